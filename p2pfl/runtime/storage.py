"""Plain data on disk, written whole or not at all, and checked when it is read.

A file is a msgpack map {"format", "sizes", "crc32"}, followed by the codec's frames.
"""

import functools
import itertools
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgpack

from p2pfl.errors import BadInput, check_format
from p2pfl.report.folder import replacing
from p2pfl.runtime import codec

FORMAT = 1


class Damaged(Exception):
    """The file is missing, cut short or altered."""


def write(path: Path, value: Any) -> None:
    frames = codec.frames_of(value)
    header = {"format": FORMAT, "sizes": [len(frame) for frame in frames], "crc32": checksum(frames)}
    with replacing(path) as file:
        file.writelines([msgpack.packb(header), *frames])


def read(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            unpacker = msgpack.Unpacker(file)
            header = unpacker.unpack()
            file.seek(unpacker.tell())
            content = memoryview(file.read())
        ends = list(itertools.accumulate(header["sizes"], initial=0))
        frames = [content[start:end] for start, end in itertools.pairwise(ends)]
        if ends[-1] != len(content) or checksum(frames) != header["crc32"]:
            raise ValueError("its checksum is wrong")
        check_format(path, header["format"], FORMAT)
        return codec.unpack(frames[0], frames[1:])
    except BadInput:
        raise
    except (OSError, ValueError, TypeError, LookupError, msgpack.UnpackException) as error:
        raise Damaged(f"{path.name} is damaged: {error}") from error


def checksum(parts: Iterable[Any]) -> int:
    return functools.reduce(lambda crc, part: zlib.crc32(part, crc), parts, 0)

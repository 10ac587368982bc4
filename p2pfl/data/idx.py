"""IDX files, the format of MNIST and its relatives."""

import gzip
import math
import re
import struct
from pathlib import Path

import numpy as np

from p2pfl.capacity import memory_bytes
from p2pfl.data.examples import Array, Examples, Source, from_arrays
from p2pfl.data.files import reading
from p2pfl.errors import BadInput

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_IMAGES = re.compile(r"(?P<prefix>.*)images[-._]idx\d.*", re.IGNORECASE)


def is_images(path: Path) -> bool:
    return _IMAGES.fullmatch(path.name) is not None and not path.name.startswith(".")


def read_folder(folder: Path) -> Source:
    # Keyed by prefix, since a folder often holds each file both gzipped and not.
    images = {_prefix(path): path for path in sorted(folder.iterdir(), reverse=True) if _is_images_file(path)}
    test = [path for prefix, path in images.items() if re.search("t10k|test", prefix)]
    train = [path for path in images.values() if path not in test]
    if len(train) > 1 or len(test) > 1 or not images:
        raise BadInput(f"{folder} holds {len(images)} sets of IDX images; name one images file, or a glob")
    return Source(*(read_images(path) for path in train + test))


def read_images(path: Path) -> Examples:
    labels = find(path.parent, f"{_prefix(path)}labels")
    if labels is None:
        raise BadInput(f"{path} has no labels beside it; expected {_prefix(path)}labels-idx1-ubyte")
    return from_pixels(str(path), read_array(path), read_array(labels))


def find(folder: Path, stem: str) -> Path | None:
    """The file for a stem such as train-images, gzipped or not, however its ending is punctuated."""
    pattern = re.compile(rf"{re.escape(stem)}[-._]idx\d.*", re.IGNORECASE)
    found = (path for path in folder.glob("*") if pattern.fullmatch(path.name) and path.is_file())
    return min(found, default=None)


def from_pixels(name: str, images: Array, labels: Array) -> Examples:
    return from_arrays(name, scaled(images), labels)


def scaled(images: Array) -> Array:
    return np.divide(images, 255, dtype=np.float32) if images.dtype == np.uint8 else images


def read_array(path: Path) -> Array:
    with reading(path, "an IDX file"), path.open("rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        zeros, code, dimensions = struct.unpack(">HBB", file.read(4))
        if zeros or code not in _DTYPES:
            raise ValueError("it does not begin with an IDX header")
        shape = struct.unpack(f">{dimensions}I", file.read(4 * dimensions))
        size = math.prod(shape) * np.dtype(_DTYPES[code]).itemsize
        if size > memory_bytes():
            raise ValueError(f"its header promises {size:,} bytes, more than this machine's memory")
        body = file.read(size)
        if len(body) < size or file.read(1):
            raise ValueError(f"its length is not the {size:,} bytes that its header promises")
        return np.frombuffer(body, _DTYPES[code]).reshape(shape)


def _is_images_file(path: Path) -> bool:
    return is_images(path) and path.is_file()


def _prefix(images: Path) -> str:
    return _IMAGES.sub(r"\g<prefix>", images.name).lower()

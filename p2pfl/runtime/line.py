"""The private line between a launcher and one of its nodes. Models never reach a peer this way.

A message is a count of frames, their sizes and the frames. The socket may end in this machine's kernel, in
`ssh` or in a Ray actor.
"""

import socket
import struct
from collections.abc import Generator
from typing import Any

import numpy as np

from p2pfl.runtime import codec

_COUNT = struct.Struct("!I")


class Line:
    """Reading never waits for the rest of a message, so a node frozen in mid-sentence blocks nobody."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._messages: list[Any] = []
        self._reader = self._read()
        self._room = next(self._reader)

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, value: Any) -> None:
        for piece in _pieces(value):
            self._connection.sendall(piece)

    def offer(self, value: Any) -> bool:
        """Sends a few bytes, unless the other end has stopped reading or is gone."""
        try:
            self._connection.send(b"".join(_pieces(value)), socket.MSG_DONTWAIT)
        except OSError:
            return False
        return True

    def receive(self) -> list[Any]:
        """Waits for some bytes, and returns the messages that they complete. Raises ConnectionError once
        the other end is closed."""
        data = memoryview(self._connection.recv(2**18))
        if not data:
            raise ConnectionError
        while data:
            count = min(len(data), len(self._room))
            self._room[:count], data = data[:count], data[count:]
            self._room = self._room[count:]
            while not self._room:
                self._room = next(self._reader)
        messages, self._messages = self._messages, []
        return messages

    def close(self) -> None:
        self._connection.close()

    def _read(self) -> Generator[memoryview]:
        """Yields each buffer that is to be filled next."""
        while True:
            count = bytearray(_COUNT.size)
            yield memoryview(count)
            sizes = bytearray(8 * _COUNT.unpack(count)[0])
            yield memoryview(sizes)
            frames = [np.empty(size, np.uint8).data for (size,) in struct.iter_unpack("!Q", sizes)]
            yield from frames
            self._messages.append(codec.unpack(frames[0], frames[1:]))
            del frames


def _pieces(value: Any) -> list[Any]:
    structure, *arrays = frames = codec.frames_of(value)
    return [struct.pack(f"!I{len(frames)}Q", len(frames), *map(len, frames)) + structure, *arrays]

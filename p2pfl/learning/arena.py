"""Vectors in memory that forked workers share, so that a job travels as a few numbers."""

import contextlib
import io
import mmap
import os
import pickle
import weakref
from typing import Any

import numpy as np
import psutil

from gossip.learner import Array

_CACHE_LINE = 64


class Arena:
    """Equal slots. One is free again once its array, and every view of that, has been collected."""

    def __init__(self, size: int, dtype: np.dtype) -> None:
        self._size, self._dtype = size, dtype
        self._slot_bytes = -(-size * dtype.itemsize // _CACHE_LINE) * _CACHE_LINE
        # Address space only: a page takes memory when it is first written.
        self._memory = mmap.mmap(-1, psutil.virtual_memory().total)
        self._end = 0
        self._free: list[int] = []
        self._offsets: dict[int, tuple[int, weakref.ref[Array]]] = {}
        self._closed = False
        self._owner = os.getpid()

    def empty(self, size: int) -> Array:
        if self._free:
            offset = self._free.pop()
        elif self._end + self._slot_bytes <= len(self._memory):
            offset, self._end = self._end, self._end + self._slot_bytes
        else:
            raise MemoryError("the nodes' models fill this machine's memory")
        vector = self._view(offset, size)
        key = id(vector)
        self._offsets[key] = offset, weakref.ref(vector, lambda _: self._release(key))
        return vector

    def fits(self, array: Array) -> bool:
        return array.ndim == 1 and array.dtype == self._dtype and len(array) <= self._size

    def pack(self, message: object) -> tuple[bytes, list[Array]]:
        """The message with its vectors as addresses, and copies that must live until it has been served."""
        stream = io.BytesIO()
        packer = _Packer(stream, self)
        packer.dump(message)
        return stream.getvalue(), packer.copies

    def unpack(self, packed: bytes) -> Any:
        """Only ever given what this process's parent packed."""
        return _Unpacker(io.BytesIO(packed), self).load()

    def close(self) -> None:
        """Gives back all memory but that of the vectors still in use, and theirs as they are collected."""
        self._closed, start = True, 0
        for offset in [*sorted(offset for offset, _ in list(self._offsets.values())), self._end]:
            self._discard(start, offset)
            start = offset + self._slot_bytes

    def _view(self, offset: int, size: int) -> Array:
        return np.ndarray(size, self._dtype, self._memory, offset)

    def _release(self, key: int) -> None:
        offset, _ = self._offsets.pop(key)
        self._free.append(offset)
        if self._closed:
            self._discard(offset, offset + self._slot_bytes)

    def _discard(self, start: int, stop: int) -> None:
        start, stop = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
        # A forked child that drops its copy of a vector must not wipe the parent's.
        if start < stop and hasattr(mmap, "MADV_REMOVE") and os.getpid() == self._owner:
            with contextlib.suppress(OSError):
                self._memory.madvise(mmap.MADV_REMOVE, start, stop - start)


class _Packer(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, arena: Arena) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self._arena = arena
        self.copies: list[Array] = []

    def reducer_override(self, item: Any) -> Any:
        arena = self._arena
        if id(item) not in arena._offsets:
            if type(item) is not np.ndarray or not arena.fits(item):
                return NotImplemented
            self.copies.append(copy := arena.empty(len(item)))
            copy[:], item = item, copy
        return _vector_at, (arena._offsets[id(item)][0], len(item))


class _Unpacker(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, arena: Arena) -> None:
        super().__init__(stream)
        self._arena = arena

    def find_class(self, module: str, name: str) -> Any:
        return self._arena._view if name == _vector_at.__name__ else super().find_class(module, name)


def _vector_at(offset: int, size: int) -> Array:
    """Stands for `Arena._view` in a packed message."""
    raise NotImplementedError

"""Every node's standing (see `membership`), or some changes to them.

Every node hears of every death. So first deaths are the bits of one integer: at 10,000 nodes, a message
that brings hundreds of them is then merged in one operation, and a view takes a kilobyte.
"""

import functools
import hashlib
from collections.abc import Mapping

import numpy as np

Stamp = tuple[int, int]
Packed = tuple[bytes, tuple[int, ...], tuple[int, ...]]


class Standings:
    __slots__ = ("_fallen", "_returned", "_stamp")

    def __init__(self, fallen: int = 0, returned: dict[int, int] | None = None) -> None:
        self._fallen = fallen
        """A bit for each node whose standing is above zero."""
        self._returned = returned or {}
        """The standings above one."""
        self._stamp: Stamp | None = None

    @classmethod
    def of(cls, standings: Mapping[int, int]) -> Standings:
        fallen = sum(1 << node for node, standing in standings.items() if standing)
        return cls(fallen, {node: standing for node, standing in standings.items() if standing > 1})

    @classmethod
    def unpack(cls, packed: Packed) -> Standings:
        fallen, nodes, values = packed
        standings = cls.of(dict(zip(nodes, values, strict=True)))
        standings._fallen |= int.from_bytes(fallen, "little")
        return standings

    def pack(self) -> Packed:
        return _as_bytes(self._fallen), tuple(self._returned), tuple(self._returned.values())

    def __getitem__(self, node: int) -> int:
        return self._returned.get(node) or self._fallen >> node & 1

    def __bool__(self) -> bool:
        return bool(self._fallen or self._returned)

    def above(self, known: Standings) -> Standings:
        """Those that are higher than in `known`."""
        returned = {node: standing for node, standing in self._returned.items() if standing > known[node]}
        return Standings(self._fallen & ~known._fallen, returned)

    def update(self, higher: Standings) -> None:
        self._fallen |= higher._fallen
        self._returned |= higher._returned
        self._stamp = None

    def pop(self, node: int) -> int:
        standing = self[node]
        if standing:
            self._fallen &= ~(1 << node)
            self._returned.pop(node, None)
        return standing

    @property
    def dead(self) -> frozenset[int]:
        alive = [node for node, standing in self._returned.items() if not standing & 1]
        return _nodes(self._fallen).difference(alive) if alive else _nodes(self._fallen)

    @property
    def stamp(self) -> Stamp:
        """Equal for equal standings, and larger after every change."""
        if self._stamp is None:
            digest = int.from_bytes(hashlib.blake2b(_as_bytes(self._fallen), digest_size=7).digest())
            total = self._fallen.bit_count() + sum(self._returned.values()) - len(self._returned)
            # The hash of integers does not depend on PYTHONHASHSEED.
            self._stamp = (total, hash((digest, frozenset(self._returned.items()))))
        return self._stamp


def _as_bytes(bits: int) -> bytes:
    return bits.to_bytes((bits.bit_length() + 7) // 8, "little")


@functools.lru_cache(maxsize=16)
def _nodes(bits: int) -> frozenset[int]:
    """Remembered, since the nodes of a simulation come to agree."""
    flags = np.unpackbits(np.frombuffer(_as_bytes(bits), np.uint8), bitorder="little")
    return frozenset(np.flatnonzero(flags).tolist())

"""Keeps glibc's heap small and quick while a module runs on batch after batch."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree


def keep_freed_memory() -> None:
    """glibc maps and faults in afresh each block larger than the largest yet freed, up to 32 MiB."""
    torch.empty(31 << 20, dtype=torch.uint8)


def joined(pieces: Iterator[Any]) -> Any:
    """On the CPU. Tensors are put end to end, scalar tensors averaged, and other leaves are the first's.

    A list and `torch.cat` would do, but each small tensor that is kept pins the hole that its batch's
    activations left. A small CNN then takes gigabytes for 60,000 images.
    """
    first, shape = pytree.tree_flatten(next(pieces))
    piles = {place: _Pile(leaf) for place, leaf in enumerate(first) if isinstance(leaf, Tensor)}
    for leaves in map(shape.flatten_up_to, pieces):
        for place, pile in piles.items():
            pile.add(leaves[place])
    return shape.unflatten([piles[i].whole() if i in piles else leaf for i, leaf in enumerate(first)])


class _Pile:
    def __init__(self, first: Tensor) -> None:
        self._row, self._scalar = first.shape[1:], not first.ndim
        self._room, self._filled = torch.empty(0, *self._row, dtype=first.dtype), 0
        self.add(first)

    def add(self, part: Tensor) -> None:
        if part.shape[1:] != self._row:
            raise ValueError(f"some rows give shape {list(self._row)}, and others {list(part.shape[1:])}")
        end = self._filled + (1 if self._scalar else len(part))
        if end > len(self._room):
            self._room.resize_(2 * end, *self._row)
        self._room[self._filled : end] = part
        self._filled = end

    def whole(self) -> Tensor:
        rows = self._room[: self._filled]
        return rows.mean() if self._scalar else rows

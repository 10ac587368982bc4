"""Data as the trainers see it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np
import numpy.typing as npt
import torch

if TYPE_CHECKING:
    from p2pfl.data.tables import Encoder

Index = npt.NDArray[np.int64]


class Rows(Protocol):
    def __len__(self) -> int: ...

    def take(self, index: Index) -> tuple[Any, torch.Tensor]:
        """The inputs and labels of one batch. Inputs are a tensor, or a tuple or dict of them."""


@dataclass(frozen=True)
class TensorRows:
    """Rows held in memory. Only these can be trained in batches of many nodes."""

    x: torch.Tensor
    y: torch.Tensor

    def __len__(self) -> int:
        return len(self.y)

    def take(self, index: Index) -> tuple[torch.Tensor, torch.Tensor]:
        chosen = torch.from_numpy(index)
        return self.x.index_select(0, chosen), self.y.index_select(0, chosen)


@dataclass(frozen=True)
class Split:
    """Rows, and which of them each node holds."""

    rows: Rows
    shards: list[Index]


@dataclass(frozen=True)
class FederatedData:
    train: Split
    test: Split
    """All of its rows are the global test set; a shard is that node's own test set, and may be empty."""
    validation: Split | None
    task: Literal["classification", "regression"]
    outputs: int
    """The number of classes, or of regression targets."""
    labels: list[Any] | None
    """The user's own name for each class, if they were not already 0, 1, 2, ..."""
    encoder: Encoder | None = None
    """How the rows were made from a table."""

    @property
    def label_scale(self) -> tuple[float, float]:
        """The centre and unit that turn a regression's outputs back into the user's amounts."""
        return (self.encoder.label.centre, self.encoder.label.unit) if self.encoder else (0.0, 1.0)

"""The work that a node asks its driver for. The engine runs many such jobs at once.

A model is one flat, read-only vector: trainable parameters first, then buffers.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from gossip.learner import Array
from p2pfl.privacy.noise import Mechanism


@dataclass(frozen=True, slots=True)
class Sharpness:
    """SAM takes the gradient a distance `rho` uphill; ASAM scales that step by `|w| + eta`."""

    rho: float
    adaptive: bool = False
    eta: float = 0.0


@dataclass(frozen=True, slots=True)
class LocalRule:
    """Each step follows `gradient + proximal * (w - start) + correction`, over trainable parameters."""

    proximal: float = 0.0
    correction: Array | None = None
    sharpness: Sharpness | None = None


class PerExample(NamedTuple):
    """DP-SGD: batches are Poisson samples, each row's gradient is clipped, and their sum gets noise."""

    mechanism: Mechanism
    clip: float
    seed: tuple[int, ...] | None = None


class Train(NamedTuple):
    """Local training on one node's rows. Gives `Trained`."""

    node: int
    round: int
    model: Array
    lr: float
    epochs: int
    batch_size: int
    rule: LocalRule = LocalRule()
    optimizer_state: dict[str, Any] | None = None
    privacy: PerExample | None = None
    steps: int | None = None
    """This many full batches, in place of `epochs`."""

    def visits(self, rows: int) -> int:
        """How many rows it trains on, repeats included, if the node has `rows`."""
        return self.steps * min(self.batch_size, rows) if self.steps else self.epochs * rows


class Trained(NamedTuple):
    model: Array
    loss: float
    """The mean over the rows trained on."""
    steps: int
    finite: bool
    """Whether the loss and every weight are finite."""
    optimizer_state: dict[str, Any] | None
    """Numbers and arrays to pass to the next `Train`; None unless `train.keep_optimizer`."""
    clip: float | None = None
    """Where DP-SGD has moved its clip norm to."""


class Evaluate(NamedTuple):
    """Gives `{"loss": ..., "accuracy": ..., ...}` on a node's shard, or on a whole split for node None."""

    model: Array
    split: Literal["train", "validation", "test", "triggered"] = "test"
    node: int | None = None


class Mix(NamedTuple):
    """Gives the weighted sum of the vectors, added in the order given, or None if it is not finite."""

    vectors: list[Array]
    weights: list[float]


Job = Train | Evaluate | Mix

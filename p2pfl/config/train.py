"""The `[train]` table."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    ValidationInfo,
    field_validator,
)

from p2pfl.config.section import Section, anchored
from p2pfl.usercode import is_reference


def _function(value: Any, info: ValidationInfo) -> Any:
    if is_reference(value):
        return anchored(value, info)
    if not callable(value):
        raise ValueError(f'{value!r} is neither a function of (output, labels) nor "code.py:name"')
    return value


Function = Annotated[Any, AfterValidator(_function)]
Rates = Annotated[list[NonNegativeFloat], Field(min_length=1)]
Counts = Annotated[list[PositiveInt], Field(min_length=1)]


class Train(Section):
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    """The local optimiser."""
    lr: NonNegativeFloat | Rates = 0.05
    """The learning rate, 0.001 unless set under adam and adamw; or a list per node, which repeats."""
    batch_size: PositiveInt | Counts = 32
    """Rows a step, or a list per node. A smaller last batch is kept; a lone row joins the one before."""
    epochs: PositiveInt | Counts = 1
    """Passes over a node's rows in a round, or a list per node."""
    steps: PositiveInt | None = None
    """Full batches that a node trains on in a round, in place of `epochs`."""
    momentum: float = Field(0.0, ge=0, lt=1)
    """The momentum of sgd."""
    weight_decay: NonNegativeFloat = 0.0
    """An L2 penalty under sgd and adam; decoupled decay under adamw."""
    keep_optimizer: bool = False
    """Carry a node's momentum or Adam moments into its next round, instead of resetting them."""
    shuffle: bool = True
    """Visit a node's rows in a new order each epoch."""
    loss: Function | None = None
    """A function of (output, labels), or "code.py:name". By default cross-entropy or squared error."""
    metrics: dict[str, Function] = {}  # noqa: RUF012
    """More test metrics by name, each given like `loss` and called once on the whole set."""
    device: str = "cpu"
    """cpu, cuda, or cuda:N."""
    trainer: Literal["auto", "reference"] = "auto"
    """auto trains many nodes in one computation where that is safe; reference always uses the plain loop."""
    workers: PositiveInt | None = None
    """Processes that train in a simulation. By default, one for each core that this process may use."""
    evaluate_every: NonNegativeInt = 1
    """Rounds between evaluations; 0 evaluates only at the end."""
    evaluate_nodes: PositiveInt = 32
    """The most nodes evaluated in a round, as a seeded sample."""
    schedule: Literal["constant", "cosine", "linear", "step", "exponential"] = "constant"
    """How the learning rate changes over the rounds."""
    decay: float = Field(0.1, gt=0, le=1)
    """The factor by which the step and exponential schedules lower the rate every `decay_every` rounds."""
    decay_every: PositiveInt = 10
    """The rounds over which the rate falls by `decay`."""
    patience: PositiveInt | None = None
    """aggregator: stop early after this many rounds without a better validation loss."""
    private: list[str] = []  # noqa: RUF012
    """Prefixes of the names of layers that never leave their node (FedPer)."""
    finetune_epochs: NonNegativeInt = 0
    """Epochs for which each node tunes the final model on its own rows."""

    @field_validator("device")
    @classmethod
    def _names_a_device(cls, device: str) -> str:
        if not re.fullmatch(r"cpu|cuda(:\d+)?", device.lower()):
            raise ValueError(f"unknown device {device!r}; choose from cpu, cuda, cuda:N")
        return device.lower()


def of_node[Number: (int, float)](setting: Number | Sequence[Number], node: int) -> Number:
    """A list of per-node values repeats."""
    return setting if isinstance(setting, (int, float)) else setting[node % len(setting)]

"""One [[faults]] table."""

from pathlib import Path
from typing import Any, Literal, Self, get_args

from pydantic import Field, ValidationInfo, field_validator, model_validator

from p2pfl.config.section import Section, anchored, built_in_or_own

KINDS = ("crash", "leave", "restart", "join", "partition", "heal", "straggle", "loss", "churn", "trace")
Phase = Literal["start", "trained", "sending", "combined", "proposing", "committed"]
PHASES: tuple[Phase, ...] = get_args(Phase)


class Fault(Section):
    """Something that goes wrong on schedule."""

    kind: Any = "crash"
    """crash, leave, restart, join, partition, heal, straggle, loss, churn, trace, or "code.py:function"."""
    nodes: list[int] | Literal["aggregator"] | None = None
    """The victims' ids, or "aggregator" for whoever leads at the time."""
    fraction: float | None = Field(None, ge=0, le=1)
    """Instead of nodes: this share of the nodes that are up at the time."""
    count: int | None = Field(None, ge=0)
    """Instead of nodes: this many of the nodes that are up at the time."""
    pick: Literal["random", "best-connected"] = "random"
    """How a fraction or count is chosen: from the seed, or the highest degree first."""
    round: int = Field(1, ge=1)
    """The first round in which the fault holds. Rounds count from 1."""
    until: int | None = None
    """The first round in which it no longer holds; by default it lasts to the end."""
    phase: Phase = "start"
    """Where in the round a crash strikes: start, trained, sending, combined, proposing or committed."""
    groups: list[list[int]] | None = None
    """The sides of a partition. Nodes that are not listed form one more side."""
    factor: float = Field(4.0, gt=0)
    """How many times longer a straggler trains."""
    rate: float = Field(0.1, ge=0, le=1)
    """For loss, the chance of losing a message. For churn, a node's chance of dropping out in a round."""
    return_rate: float = Field(0.5, ge=0, le=1)
    """For churn, the chance in each round that a node that dropped out comes back."""
    file: str | None = None
    """The availability trace to replay."""
    window: tuple[float, float] | None = None
    """The start and end of the part of the trace to replay, in the file's own unit of time."""

    @property
    def names_victims(self) -> bool:
        return (self.nodes, self.fraction, self.count) != (None, None, None)

    @field_validator("kind")
    @classmethod
    def _recognise_kind(cls, kind: Any, info: ValidationInfo) -> Any:
        return built_in_or_own(kind, info, "kind", KINDS, str.lower, callable(kind))

    @field_validator("nodes", mode="before")
    @classmethod
    def _recognise_nodes(cls, nodes: Any) -> Any:
        if isinstance(nodes, str) and nodes.lower() == "aggregator":
            return "aggregator"
        # A bare number could be an id or a count.
        if isinstance(nodes, str | int | float):
            raise ValueError('give a list of ids such as [3], or "aggregator"; for how many, use count')
        return nodes

    @field_validator("file", mode="before")
    @classmethod
    def _anchor_file(cls, file: Any, info: ValidationInfo) -> Any:
        return anchored(file, info) if isinstance(file, str | Path) else file

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        ways = ["nodes", "fraction", "count", *(["groups"] if self.kind == "partition" else [])]
        given = [key for key in ways if getattr(self, key) is not None]
        if len(given) > 1:
            raise ValueError(f"give either {given[0]} or {given[1]}, not both")
        if not given and self.kind in ("crash", "leave", "join", "partition", "straggle"):
            raise ValueError(f"a {self.kind} needs one of {', '.join(ways)}")
        if given and self.kind == "heal":
            raise ValueError(
                f"a heal ends every partition; remove {given[0]}, or give one partition an until"
            )
        if self.nodes == "aggregator" and self.kind not in ("crash", "leave", "restart"):
            raise ValueError('nodes = "aggregator" works for crash, leave and restart; name the nodes by id')
        if self.until is not None and self.until <= self.round:
            raise ValueError(f"until ({self.until}) must come after round ({self.round})")
        if self.kind == "trace" and self.file is None:
            raise ValueError("a trace needs a file")
        if self.window and self.window[0] >= self.window[1]:
            raise ValueError("window must be [start, end], with the start first")
        return self

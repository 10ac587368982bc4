"""The `[privacy]` table, and the set-ups that cannot give what it promises."""

from __future__ import annotations  # else `inspect.signature` fails on what only type checkers import

from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, field_validator, model_validator

from p2pfl.config.section import Section
from p2pfl.errors import BadInput

if TYPE_CHECKING:
    from p2pfl.config.experiment import Experiment


class Dp(Section):
    """Differential privacy. Without this table there is none."""

    level: Literal["node", "example"] = "node"
    """What is protected: all of one node's rows, or one row (DP-SGD)."""
    noise_multiplier: float | None = Field(None, ge=0, le=1e6)
    """The noise's scale over the clip norm; 1 unless epsilon is set. With 0, updates are only clipped."""
    epsilon: float | None = Field(None, ge=0.01, le=1e6)
    """The budget, which training never passes. Without noise_multiplier, the noise is set to just last."""
    delta: float = Field(1e-5, ge=1e-12, lt=1)
    """The delta of the (epsilon, delta) guarantee."""
    clip: float | Literal["adaptive"] = 1.0
    """The largest norm of an update or of one row's gradient; or "adaptive", to follow their quantile."""
    noise: Literal["gaussian", "laplace"] = "gaussian"
    """Gaussian noise with clipping in the L2 norm, or Laplace noise with clipping in the L1 norm."""
    initial_clip: PositiveFloat = 0.1
    """adaptive: the clip norm to begin with."""
    quantile: float = Field(0.5, gt=0, lt=1)
    """adaptive: the share of norms that should be left unclipped."""
    clip_lr: float = Field(0.2, gt=0, le=1)
    """adaptive: how fast the clip norm's logarithm follows that quantile."""
    seeded: bool = False
    """Simulations only: draw the noise from `seed`, so that a run repeats. That voids the guarantee."""

    @field_validator("level", "noise", mode="before")
    @classmethod
    def _any_case(cls, word: Any) -> Any:
        return word.lower() if isinstance(word, str) else word

    @field_validator("clip", mode="before")
    @classmethod
    def _norm_or_adaptive(cls, clip: Any) -> Any:
        if str(clip).lower() == "adaptive":
            return "adaptive"
        if isinstance(clip, bool) or not isinstance(clip, int | float) or not 0 < clip < 1e30:
            raise ValueError(f'expected a number above 0 or "adaptive", not {clip!r}')
        return clip

    @model_validator(mode="after")
    def _noise_for_a_budget(self) -> Self:
        if self.noise_multiplier == 0 and self.epsilon:
            raise ValueError("no epsilon can be kept without noise; leave noise_multiplier out")
        return self


class Privacy(Section):
    secure: bool = False
    """Add updates under masks, so that a peer learns only sums."""
    colluders: NonNegativeInt = 0
    """secure, aggregator: how many peers may pool what they know with another, to no avail."""
    dp: Dp | None = None
    """Differential privacy."""

    def check(self, experiment: Experiment) -> None:
        """Raises ValueError with the reason if the rest of the experiment would break the guarantee."""
        if self.colluders and not self.secure:
            raise ValueError("privacy.colluders means nothing without privacy.secure = true")
        if self.secure and (reason := self._against_masks(experiment)):
            raise ValueError(f"privacy.secure cannot be used {reason}")
        if self.dp and (reason := _against_noise(self.dp, experiment)):
            raise ValueError(f"privacy.dp cannot be used {reason}")

    def check_real(self) -> None:
        if self.dp and self.dp.seeded:
            raise BadInput(
                "privacy.dp.seeded is for simulations: a peer that knows the seed can remove the noise"
            )

    def _against_masks(self, experiment: Experiment) -> str | None:
        protocol, least = experiment.protocol, self.colluders + 3
        if protocol.name not in ("gossip", "aggregator"):
            why = {
                "async": "masks cancel only among nodes that are in the same round",
                "push-sum": "it sends running totals down single links",
                "relay-sum": "a leaf's message is its own model",
                "vertical": "its models bring their own encryption",
            }.get(protocol.name, "no node sends anything")
            return f'under {protocol.name}: {why}; leave it out, or choose "gossip" or "aggregator"'
        if experiment.model.name == "mocha":
            return "with mocha, whose aggregator needs each node's own model"
        if experiment.algorithm.family == "median":
            return "with median, which needs each node's update, where masks give only their sum"
        if protocol.minority:
            return "with protocol.minority: two lineages could each open a sum of the same updates"
        if self.colluders and protocol.name == "gossip":
            return (
                "with privacy.colluders under gossip: two nodes could subtract the sums of their overlapping "
                'neighbourhoods; set protocol.name = "aggregator"'
            )
        if (experiment.nodes or least) < least:
            return f"with {experiment.nodes} nodes: a sum hides a node's update only among at least {least}"
        return None


def _against_noise(dp: Dp, experiment: Experiment) -> str | None:
    train, name = experiment.train, experiment.algorithm.family
    if experiment.protocol.name == "vertical" or experiment.model.name in ("kmeans", "mocha"):
        return "here: it is for neural networks that nodes train on rows of their own"
    if train.patience:
        return "with train.patience, which would send exact validation losses"
    if train.private or train.finetune_epochs:
        key = "private" if train.private else "finetune_epochs"
        return f"with train.{key}: the personal models that are saved would not be covered"
    if name == "qfedavg":
        return "with qfedavg, which sends each node's exact loss"
    if dp.level == "node" and name in ("scaffold", "fednova"):
        return f'per node with {name}, which sends more than a model; set privacy.dp.level = "example"'
    if dp.level == "example" and name in ("fedsam", "fedasam"):
        return f"per example with {name}, whose step uphill follows a gradient that has no noise"
    if dp.level == "node" and dp.clip == "adaptive" and experiment.protocol.name == "push-sum":
        return (
            "with an adaptive clip under push-sum, which only adds models up; give privacy.dp.clip a number"
        )
    return None

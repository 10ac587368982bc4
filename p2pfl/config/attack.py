"""The `[attack]` table."""

from typing import Any

from pydantic import Field, NonNegativeInt, ValidationInfo, field_validator

from p2pfl.config.section import Section, built_in_or_own

ATTACKS = ("none", "label-flip", "sign-flip", "noise", "scaling", "little-is-enough", "backdoor")


class Attack(Section):
    """Misbehaving nodes, and what a curious one could learn. Only in a simulation."""

    name: Any = "none"
    """none, label-flip, sign-flip, noise, scaling, little-is-enough, backdoor, or "code.py:Name"."""
    fraction: float = Field(0.2, ge=0, lt=1)
    """The share of the nodes with rows that attack, chosen from the seed."""
    nodes: list[NonNegativeInt] | None = None
    """The attackers' ids, in place of `fraction`."""
    strength: float | None = None
    """Multiplies the update (10 for scaling, else 1); the deviation of noise (1); little-is-enough's z."""
    target: str | bool | int | None = None
    """backdoor: the label that the trigger should bring about; the first class unless set."""
    membership: bool = False
    """Measure membership inference on the final model, and on the models that nodes send."""

    @property
    def on(self) -> bool:
        return self.name != "none" or self.membership

    @field_validator("name")
    @classmethod
    def _known(cls, name: Any, info: ValidationInfo) -> Any:
        return built_in_or_own(name, info, "attack", ATTACKS, _plain, hasattr(name, "forge"))


def _plain(name: str) -> str:
    return "-".join(name.lower().replace("_", " ").split()).removesuffix("ping").removeprefix("a-")

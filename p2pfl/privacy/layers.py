"""Layers that differential privacy cannot cover."""

from typing import TYPE_CHECKING

from p2pfl.errors import BadInput

if TYPE_CHECKING:
    from torch import nn


def refuse_batch_statistics(module: nn.Module, level: str) -> None:
    for name, layer in module.named_modules():
        if level == "example" and getattr(layer, "max_norm", None):
            raise BadInput(
                f"privacy.dp per example cannot cover the {type(layer).__name__} {name!r}: with max_norm it "
                "rescales the entries that a row looks up, which would escape the noise; leave max_norm out"
            )
        tracks = getattr(layer, "track_running_stats", False)
        mixes = any(kind.__name__ == "_BatchNorm" for kind in type(layer).__mro__)
        if tracks or (mixes and level == "example"):
            why = "its running statistics would escape the noise" if tracks else "it mixes a batch's rows"
            raise BadInput(
                f"privacy.dp cannot cover the {type(layer).__name__} {name!r}: {why}; "
                "use GroupNorm or LayerNorm"
            )

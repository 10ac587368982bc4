"""Which entries of the engine's vector nodes share, and which stay private.

Arivazhagan et al. 2019, "Federated Learning with Personalization Layers" (FedPer).
"""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from gossip.learner import Array, State
from p2pfl.config.section import suggest
from p2pfl.errors import BadInput


class Sharing:
    """The shared vector is the engine's with the private layers cut out: `parameters`, then `buffers`."""

    def __init__(
        self, initial: Array, parameters: int, spans: Mapping[str, slice], private: Sequence[str]
    ) -> None:
        self._private = np.zeros(len(initial), dtype=bool)
        for layer in private:
            for span in _spans_of(layer, spans):
                self._private[span] = True
        self._shared = ~self._private
        self._all_parameters = parameters
        self.has_private = bool(self._private.any())
        self.parameters = int(self._shared[:parameters].sum())
        self.buffers = int(self._shared[parameters:].sum())
        if not self.parameters:
            raise BadInput("train.private leaves no trainable layer to share; list fewer layers")
        self.initial, self._initial_private = self.split(initial)
        sizes = sorted({(span.start, np.count_nonzero(self._shared[span])) for span in spans.values()})
        starts = set(itertools.accumulate(int(size) for _, size in sizes))
        self.cuts = {
            length: sorted(start for start in starts if 0 < start < length)
            for length in (self.parameters, self.parameters + self.buffers)
        }
        """For a shared vector with or without its buffers, where each tensor but the first begins."""
        self.zeros = frozen(np.zeros(self.parameters, dtype=initial.dtype))

    def split(self, whole: Array) -> tuple[Array, Array | None]:
        """The shared part and the private part."""
        if not self.has_private:
            return whole, None
        return frozen(whole[self._shared]), frozen(whole[self._private])

    def whole(self, shared: Array, private: Array | None = None) -> Array:
        """The engine's vector. Private layers that are not given have their initial values."""
        if not self.has_private:
            return shared
        whole = np.empty(len(self._shared), dtype=shared.dtype)
        whole[self._shared] = shared
        whole[self._private] = self._initial_private if private is None else private
        return frozen(whole)

    def without_buffers(self, state: State) -> State:
        return state | {"model": state["model"][: self.parameters]} if self.buffers else state

    def widen(self, correction: Array) -> Array:
        """A correction to the shared parameters, as one to all parameters."""
        wide = np.zeros(self._all_parameters, dtype=correction.dtype)
        wide[self._shared[: self._all_parameters]] = correction
        return wide


def frozen(vector: Array) -> Array:
    vector.setflags(write=False)
    return vector


def _spans_of(layer: str, spans: Mapping[str, slice]) -> list[slice]:
    """Whole names only: "layers.1" does not take "layers.10" along."""
    prefix = layer.rstrip(".") + "."
    found = [span for name, span in spans.items() if f"{name}.".startswith(prefix)]
    if not found:
        layers = dict.fromkeys(name.rpartition(".")[0] or name for name in spans)
        raise BadInput(f"train.private: the model trains no layer {layer!r}; {suggest(layer, layers)}")
    return found

"""One training step: the local rule, then the optimiser. Both trainers use it.

Every tensor here is a stack with a row per node; the plain loop's stacks have one row.
"""

import copy
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from gossip.learner import Array
from p2pfl.config.train import Train
from p2pfl.learning.jobs import LocalRule, Sharpness
from p2pfl.learning.layout import Layout

ROW_MULTIPLE = 32
"""Rows are padded to whole vector registers: torch rounds a remainder otherwise, wherever it falls."""


class Batch(NamedTuple):
    load: Callable[[], tuple[Any, Tensor]]
    """The inputs and labels of each node in turn."""
    seed: Callable[[int], int]
    """What a row of the stack seeds dropout and augmentation with."""


class Slopes(NamedTuple):
    loss: Tensor
    used: tuple[bool, ...]
    """Whether the loss depended on each weight. As in `torch.optim`, the others stand still."""


class Differentiator(Protocol):
    width: int
    """The most nodes that it takes at once."""

    def __call__(
        self,
        weights: list[Tensor],
        buffers: list[Tensor],
        batch: Batch,
        into: list[Tensor],
        scale: float | None,
    ) -> Slopes:
        """Updates the buffers, and writes the gradients to `into`, or adds them to it times `scale`."""


class Cohort:
    """Nodes that train together. `flat` has, under each name, one padded stack for each weight."""

    def __init__(
        self, layout: Layout, flat: dict[str, list[Tensor]], buffers: list[Tensor], counts: Array
    ) -> None:
        self.layout, self.flat, self.buffers = layout, flat, buffers
        self.counts = counts
        """The steps that Adam has taken, by node and weight."""
        self._parts: dict[tuple[int, int], Cohort] = {}

    @classmethod
    def load(cls, layout: Layout, vectors: dict[str, Sequence[Array]], device: torch.device) -> Cohort:
        models = vectors["weights"]

        def stack(rows: Sequence[Array], span: slice, multiple: int) -> Tensor:
            size = span.stop - span.start
            tensor = torch.empty(len(rows), size + -size % multiple, dtype=layout.dtype)
            array = tensor.numpy()
            array[:, size:] = 0
            for i, row in enumerate(rows):
                array[i, :size] = row[span]
            return tensor.to(device)

        flat = {
            name: [stack(rows, e.span, ROW_MULTIPLE) for e in layout.weights]
            for name, rows in vectors.items()
        }
        buffers = [entry.decode(stack(models, entry.span, 1)) for entry in layout.buffers]
        return cls(layout, flat, buffers, np.zeros((len(models), len(layout.weights)), np.float32))

    def store(self, name: str, vectors: Sequence[Array]) -> None:
        pieces = list(zip(self.layout.weights, self.flat[name], strict=True))
        if name == "weights":
            pieces += [
                (e, e.encode(b, self.layout.dtype))
                for e, b in zip(self.layout.buffers, self.buffers, strict=True)
            ]
        for entry, stack in pieces:
            for vector, row in zip(vectors, stack.cpu().numpy()[:, : entry.shape.numel()], strict=True):
                vector[entry.span] = row

    def part(self, first: int, stop: int) -> Cohort:
        """Some of the nodes, sharing this cohort's memory."""
        if stop - first == len(self.counts):
            return self
        if (first, stop) not in self._parts:
            flat = {name: [stack[first:stop] for stack in stacks] for name, stacks in self.flat.items()}
            buffers = [stack[first:stop] for stack in self.buffers]
            self._parts[first, stop] = Cohort(self.layout, flat, buffers, self.counts[first:stop])
        return self._parts[first, stop]

    def add_zeros(self, name: str) -> None:
        """To be called before any part is taken."""
        self.flat[name] = [torch.zeros_like(stack) for stack in self.flat["weights"]]

    def shaped(self, stacks: list[Tensor]) -> list[Tensor]:
        return [
            stack.as_strided((stack.shape[0], *entry.shape), (stack.stride(0), *entry.stride))
            for entry, stack in zip(self.layout.weights, stacks, strict=True)
        ]

    @functools.cached_property
    def weights(self) -> list[Tensor]:
        return self.shaped(self.flat["weights"])

    @functools.cached_property
    def gradients(self) -> list[Tensor]:
        return self.shaped(self.flat["gradients"])

    @functools.cached_property
    def first_counts(self) -> tuple[Tensor, ...]:
        return torch.from_numpy(self.counts[0]).unbind()


def moments_of(settings: Train) -> tuple[str, ...]:
    """The names of the optimiser's vectors in `optimizer_state`."""
    if settings.optimizer == "sgd":
        return ("momentum",) if settings.momentum else ()
    return ("mean", "square")


def needs_gradients(settings: Train, rule: LocalRule) -> bool:
    """Plain SGD adds each gradient to its weight as it is computed, and never stores it."""
    ruled = rule.proximal or rule.correction is not None or rule.sharpness is not None
    return bool(ruled or moments_of(settings) or settings.weight_decay)


def step(
    cohort: Cohort, differentiate: Differentiator, batch: Batch, settings: Train, rule: LocalRule, lr: float
) -> Tensor:
    """Moves the cohort's weights, and gives each node's loss before the move."""
    flat = cohort.flat
    if "gradients" not in flat:
        return differentiate(cohort.weights, cohort.buffers, batch, cohort.weights, -lr).loss
    if rule.sharpness is not None:
        batch = batch._replace(load=functools.partial(_copy_of, functools.cache(batch.load)))
    loss, used = differentiate(cohort.weights, cohort.buffers, batch, cohort.gradients, None)
    if rule.sharpness is not None:
        _zero_unused(flat["gradients"], used)
        uphill = cohort.shaped(_uphill(flat["weights"], flat["gradients"], rule.sharpness))
        discarded = [buffer.clone() for buffer in cohort.buffers]
        used = differentiate(uphill, discarded, batch, cohort.gradients, None).used
    if rule.proximal or rule.correction is not None:
        _zero_unused(flat["gradients"], used)
        used = (True,) * len(used)
    if rule.proximal:
        drift = torch._foreach_sub(flat["weights"], flat["start"])
        torch._foreach_add_(flat["gradients"], drift, alpha=rule.proximal)
    if rule.correction is not None:
        torch._foreach_add_(flat["gradients"], flat["correction"])
    if any(used):
        (_sgd if settings.optimizer == "sgd" else _adam)(cohort, used, settings, lr)
    return loss


def _copy_of(load: Callable[[], tuple[Any, Tensor]]) -> tuple[Any, Tensor]:
    """Both of SAM's passes see one augmentation of the batch, even if the module changes its input."""
    return copy.deepcopy(load())


def _zero_unused(gradients: list[Tensor], used: tuple[bool, ...]) -> None:
    for gradient, is_used in zip(gradients, used, strict=True):
        if not is_used:
            gradient.zero_()


def _uphill(weights: list[Tensor], gradients: list[Tensor], sharpness: Sharpness) -> list[Tensor]:
    """SAM's `w + ρ g / |g|`, or ASAM's `w + ρ T² g / |T g|` with `T = |w| + η` (Caldarola et al. 2022)."""
    scales = [weight.abs().add_(sharpness.eta) for weight in weights if sharpness.adaptive]
    if scales:
        torch._foreach_mul_(gradients, scales)
    norms = torch.stack([torch.linalg.vector_norm(gradient, dim=1) for gradient in gradients], 1)
    length = sharpness.rho / ((norms * norms).sum(1, keepdim=True).sqrt() + 1e-12)
    if scales:
        torch._foreach_mul_(gradients, scales)
    return [
        torch.addcmul(weight, gradient, length) for weight, gradient in zip(weights, gradients, strict=True)
    ]


# These are the kernels behind `torch.optim`'s `fused=True`. That package takes over a second to load.


def _sgd(cohort: Cohort, used: tuple[bool, ...], settings: Train, lr: float) -> None:
    stacks = _chosen(cohort, ("weights", "gradients", "momentum"), used)
    plain: Any = {"dampening": 0.0, "nesterov": False, "maximize": False, "is_first_step": False}
    torch._fused_sgd_(*stacks, lr=lr, momentum=settings.momentum, weight_decay=settings.weight_decay, **plain)


def _adam(cohort: Cohort, used: tuple[bool, ...], settings: Train, lr: float) -> None:
    kernel: Any = torch._fused_adam_ if settings.optimizer == "adam" else torch._fused_adamw_
    plain = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}
    cohort.counts += used
    first = 0
    # The kernel takes one step count a tensor, and nodes that keep their optimiser differ in it.
    for _, alike in itertools.groupby(cohort.counts.tolist()):
        stop = first + len(list(alike))
        part, first = cohort.part(first, stop), stop
        stacks = _chosen(part, ("weights", "gradients", "mean", "square"), used)
        counts = list(itertools.compress(part.first_counts, used))
        if not stacks[0][0].is_cpu:
            counts = [count.to(stacks[0][0].device) for count in counts]
        kernel(*stacks, [], counts, lr=lr, weight_decay=settings.weight_decay, **plain)


def _chosen(cohort: Cohort, names: tuple[str, ...], used: tuple[bool, ...]) -> list[list[Tensor]]:
    return [list(itertools.compress(cohort.flat.get(name, ()), used)) for name in names]

"""DP-SGD (Abadi et al., 2016): the noisy sum of a Poisson sample's clipped gradients."""

import math

import torch
from torch import Tensor

from p2pfl import streams
from p2pfl.data.examples import each
from p2pfl.data.rows import Index
from p2pfl.learning import jobs
from p2pfl.learning.descent import Batch, Slopes
from p2pfl.learning.problem import Problem
from p2pfl.learning.reference import Reference
from p2pfl.privacy import noise
from p2pfl.privacy.gradients import RowGradients, add_weighted, norms

_GRADIENT_ELEMENTS = 1 << 26
"""The most that the rows' own gradients may take at once. A larger batch is taken in pieces."""


class DpSgd:
    """A `descent.Differentiator` for one node at a time."""

    width = 1

    def __init__(self, problem: Problem, device: torch.device) -> None:
        self._problem, self._device = problem, device
        self._plain = Reference(problem, device)
        self.gradients = RowGradients(problem, self._plain.module, device)
        self._piece = max(1, min(512, _GRADIENT_ELEMENTS // problem.layout.parameters))

    def begin(self, job: jobs.Train) -> int:
        """Gives the number of steps."""
        assert job.privacy
        self._mechanism, self.clip, seed = job.privacy
        self._rng = noise.generator(seed)
        self._shard = self._problem.data.train.shards[job.node]
        self._batches = math.ceil(len(self._shard) / job.batch_size)
        # A row's dropout depends on its place in the batch, so the run's seed would tie it to other rows.
        streams.seed_globals(int(self._rng.integers(2**32)), self._device)
        return self._batches * job.epochs

    def sample(self) -> Index:
        """Each row with the same chance, independently. It may be empty."""
        size = self._rng.binomial(len(self._shard), 1 / self._batches)
        return self._shard[self._rng.choice(len(self._shard), size, replace=False, shuffle=False)]

    def __call__(
        self,
        weights: list[Tensor],
        buffers: list[Tensor],
        batch: Batch,
        into: list[Tensor],
        scale: float | None,
    ) -> Slopes:
        assert scale is None
        layout, mechanism, clip = self._problem.layout, self._mechanism, self.clip
        expected = len(self._shard) / self._batches  # the real size would give away who is in the sample
        # What a module notes in its buffers would carry one step's rows into the next, unclipped.
        self._plain.bind(weights, [buffer.clone() for buffer in buffers])
        dtype = "float64" if layout.dtype == torch.float64 else "float32"
        drawn = torch.from_numpy(mechanism.draw(self._rng, layout.parameters, 1, dtype)).to(self._device)
        totals = [stack[0] for stack in into]
        for total, entry in zip(totals, layout.weights, strict=True):
            torch.mul(
                drawn[entry.span].view(entry.shape), mechanism.value_multiplier * clip / expected, out=total
            )

        inputs, labels = batch.load()
        loss, centred = drawn.new_zeros(1), 0.0
        for first in range(0, len(labels), self._piece):
            piece = each(lambda rows, first=first: rows[first : first + self._piece], (inputs, labels))
            summed, gradients = self.gradients.method(*piece)
            lengths = norms(
                torch.stack([norms(rows, mechanism.norm) for rows in gradients], 1), mechanism.norm
            )
            factors = (clip / expected) / lengths.clamp(min=clip)
            for total, rows in zip(totals, gradients, strict=True):
                add_weighted(total, rows, factors)
            loss += summed / expected
            if mechanism.count_scale is not None:
                centred += int((lengths <= clip).sum()) - len(lengths) / 2
        if mechanism.count_scale is not None:
            centred += mechanism.count_scale * float(mechanism.draw(self._rng, 1)[0])
            self.clip = mechanism.next_clip(clip, centred / expected)
        return Slopes(loss, (True,) * len(weights))

"""Decides, for each batch size, between a traced program and the module's own Python.

Nothing here depends on a timing, on the number of workers or on which jobs have been run.
"""

import collections
import functools
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from p2pfl import streams
from p2pfl.data.rows import TensorRows
from p2pfl.learning import effects
from p2pfl.learning.batched import pooled, rewrites, stacking
from p2pfl.learning.batched.graph import Graph
from p2pfl.learning.batched.program import Program
from p2pfl.learning.batched.tracing import Untraceable, trace
from p2pfl.learning.descent import Batch, Cohort, Differentiator
from p2pfl.learning.problem import Problem
from p2pfl.learning.reference import Reference

MIN_WIDTH, MAX_WIDTH = 4, 32
CACHE_BYTES = 8 << 20
"""The tensors of one step of a stack should stay in the processor's cache."""
CUDA_WIDTH, CUDA_BYTES = 1024, 1 << 30
MIN_STEPS = 3
"""A trace costs tens of steps, so a batch size gets one only if an epoch of all nodes meets it this often."""
MAX_TRACES = 64
LARGE_BYTES = 32 << 20
"""A model this large gains nothing from a trace, and its copies are worth more than the time to make them."""
GRADIENT_TOLERANCE = 0.05
_PROBED_NODES = 3


class Probe(NamedTuple):
    """One step's results, as stacks."""

    forward: list[Tensor]
    """The loss and the buffers."""
    gradients: list[Tensor]


class Planner:
    def __init__(self, problem: Problem, device: torch.device) -> None:
        self._problem, self._device = problem, device
        self._large = problem.layout.size * problem.layout.dtype.itemsize > LARGE_BYTES
        self._reference: Reference | None = None
        self._chosen: dict[int, Program | str] = {}
        self._common: dict[int, list[int]] = {}

    @functools.cached_property
    def effect(self) -> effects.Effect | None:
        """What the module's Python does besides computing, in a step of the usual size."""
        return self._watch(self._usual_size)

    @property
    def keeps_copies(self) -> bool:
        """Whether one copy of the module serves job after job. With state, one job would affect the next."""
        return not self._large and self.effect not in (effects.Effect.OWN_STATE, effects.Effect.SHARED_STATE)

    @property
    def reference(self) -> Reference:
        self._reference = self._reference or Reference(self._problem, self._device)
        return self._reference

    def discard_copy(self) -> None:
        self._reference = None

    @functools.cached_property
    def obstacle(self) -> str | None:
        """Why every step takes the plain loop, if it does."""
        if self._problem.settings.trainer == "reference":
            return "train.trainer asks for it"
        if not isinstance(self._problem.data.train.rows, TensorRows):
            return "the rows are not one tensor in memory"
        if self.effect is not None:
            return self.effect.value
        if self._large:
            return "it is too large to gain from batching"
        chosen = self._program(self._usual_size)
        return chosen if isinstance(chosen, str) else None

    def differentiator(self, batch_size: int, rows: int) -> Differentiator:
        """For a step on `rows` rows, in a job whose batches have up to `batch_size`."""
        if self.obstacle is None and (rows == self._usual_size or rows in self._common_sizes(batch_size)):
            chosen = self._program(rows)
            if isinstance(chosen, Program):
                return chosen
        return self.reference

    def width(self, batch_size: int) -> int:
        """How many nodes to train together."""
        return self.differentiator(batch_size, self._common_sizes(batch_size)[0]).width

    @functools.cached_property
    def _usual_size(self) -> int:
        return self._common_sizes(int(np.ravel(self._problem.settings.batch_size)[0]))[0]

    @functools.cached_property
    def _labels_are_not_negative(self) -> bool:
        rows = self._problem.data.train.rows
        return isinstance(rows, TensorRows) and bool((rows.y >= 0).all())

    def _common_sizes(self, batch_size: int) -> list[int]:
        """The most frequent first, and never none."""
        if batch_size not in self._common:
            shards = self._problem.data.train.shards
            steps = collections.Counter(
                s for shard in shards for s in streams.batch_sizes(len(shard), batch_size)
            )
            ranked = sorted(steps, key=lambda size: (-steps[size] * size, size))[:MAX_TRACES]
            self._common[batch_size] = [s for s in ranked if steps[s] >= MIN_STEPS] or ranked[:1] or [2]
        return self._common[batch_size]

    def _program(self, rows: int) -> Program | str:
        if rows not in self._chosen:
            try:
                self._chosen[rows] = self._build(rows)
            except Untraceable as refusal:
                self._chosen[rows] = str(refusal)
            except Exception as error:
                # If the fault is the module's own, the plain loop meets it again and names the node.
                self._chosen[rows] = f"tracing it raised {type(error).__name__}"
        return self._chosen[rows]

    def _watch(self, rows: int) -> effects.Effect | None:
        reference = Reference(self._problem, self._device)
        try:
            streams.seed_globals(0, self._device)
            inputs, labels = self._batch(rows, 0, 1).load()
            run = functools.partial(reference.backpropagate, inputs, labels)
            return effects.watch(run, reference.module, self._problem.objective.user_loss)
        except Exception:
            return effects.Effect.RAISES

    def _build(self, rows: int) -> Program:
        if rows != self._usual_size and (effect := self._watch(rows)):
            raise Untraceable(effect.value)
        reference, cohort = Reference(self._problem, self._device), self._cohort(1)
        reference.bind(cohort.weights, cohort.buffers)
        graph = trace(reference, *self._batch(rows, _PROBED_NODES, 1).load())
        if self._labels_are_not_negative:
            rewrites.fuse_cross_entropy(graph)
        dtype, on_cpu = self._problem.layout.dtype, self._device.type == "cpu"
        expected = self._probe(self.reference, rows, 1, 1)
        coarsest = max(torch.finfo(value.dtype).eps for value in graph.weights)
        width = _width(graph, on_cpu)
        if width > 1:
            program = Program(graph, width, dtype, self._device)
            nodes = min(width, _PROBED_NODES)
            alone, together = self._probe(program, rows, nodes, 1), self._probe(program, rows, nodes, nodes)
            same_bits = not on_cpu or all(map(torch.equal, chain(*alone), chain(*together), strict=True))
            if same_bits and _agree(expected, together, coarsest):
                return program
        rewrites.pool_before_relu(graph)
        if on_cpu:
            pooled.fuse_convolution_and_pool(graph)
            rewrites.use_channels_last(graph)
        program = Program(graph, 1, dtype, self._device)
        if not _agree(expected, self._probe(program, rows, 1, 1), coarsest):
            raise Untraceable("its trace does not reproduce it")
        return program

    def _probe(self, differentiator: Differentiator, rows: int, nodes: int, at_once: int) -> Probe:
        """On other rows than the trace saw."""
        cohort, losses = self._cohort(nodes), []
        for first in range(0, nodes, at_once):
            part, batch = cohort.part(first, first + at_once), self._batch(rows, first, at_once)
            losses.append(differentiator(part.weights, part.buffers, batch, part.gradients, None).loss)
        return Probe([torch.cat(losses), *cohort.buffers], cohort.gradients)

    def _cohort(self, nodes: int) -> Cohort:
        """Off the initial weights, whose zeros and ones could hide a wrong rule."""
        layout, noise = self._problem.layout, np.random.default_rng(0)
        vectors = [layout.read(self._problem.module) for _ in range(nodes)]
        for vector in vectors:
            vector[: layout.parameters] += (noise.random(layout.parameters, np.float32) - 0.5) / 50
        cohort = Cohort.load(layout, {"weights": vectors}, self._device)
        cohort.add_zeros("gradients")
        return cohort

    def _batch(self, rows: int, first: int, nodes: int) -> Batch:
        data = self._problem.data.train.rows
        index = np.arange(first * rows, (first + nodes) * rows) * 7919 % len(data)
        return Batch(lambda: self._problem.batch(data, index, self._device), lambda node: first + node)


def _width(graph: Graph, on_cpu: bool) -> int:
    work = [call for call in graph.calls if not call.is_view]
    in_turns = [call.name for call in work if stacking.stacked(call) is None]
    if 4 * len(in_turns) > len(work) or {"convolution", "mkldnn_rnn_layer"}.intersection(in_turns):
        return 1
    most, budget = (MAX_WIDTH, CACHE_BYTES) if on_cpu else (CUDA_WIDTH, CUDA_BYTES)
    width = min(most, budget // graph.peak_bytes())
    # A step this large spends its time in kernels, and torch's own fused ones are the faster.
    return width if width >= MIN_WIDTH else 1


def _agree(expected: Probe, found: Probe, eps: float) -> bool:
    """Up to rounding, which moves gradients further: it can tip a ReLU or a maximum the other way."""
    forward = min(eps**0.5, GRADIENT_TOLERANCE)
    return _close(expected.forward, found.forward, forward) and _close(
        expected.gradients, found.gradients, GRADIENT_TOLERANCE
    )


def _close(expected: list[Tensor], found: list[Tensor], tolerance: float) -> bool:
    """For the first node. What is zero in theory, as a bias's gradient before BatchNorm, is all rounding."""
    pairs = [(a[0].double(), b[0].double()) for a, b in zip(expected, found, strict=True)]
    floor = max(float(a.norm()) for a, _ in pairs) / 1000
    return all(float((a - b).norm()) <= tolerance * (float(a.norm()) + floor) for a, b in pairs)

"""The training loop, over cohorts of nodes whose jobs are alike."""

import collections
import itertools
import math
import traceback
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gossip.learner import Array
from p2pfl import streams, usercode
from p2pfl.errors import RunFailed
from p2pfl.learning import descent
from p2pfl.learning.batched.planner import Planner
from p2pfl.learning.descent import Batch, Cohort
from p2pfl.learning.heap import joined
from p2pfl.learning.jobs import Train
from p2pfl.learning.problem import Problem
from p2pfl.privacy.dpsgd import DpSgd

Destination = dict[str, Array]
"""Where a job's "weights" go, and the optimiser's moments if they are kept."""


class Outcome(NamedTuple):
    loss: float
    steps: int
    finite: bool
    counts: list[float] | None
    clip: float | None = None


class Trainer:
    def __init__(self, problem: Problem, device: torch.device) -> None:
        self._problem, self._device = problem, device
        self.planner = Planner(problem, device)
        self._dp_sgd: DpSgd | None = None

    def sizes(self, job: Train) -> list[int]:
        """The rows in each of a job's steps."""
        rows = self._rows(job)
        if job.steps and rows:
            return [job.visits(rows) // job.steps] * job.steps
        return streams.batch_sizes(rows, job.batch_size) * job.epochs

    def train(self, jobs: Sequence[Train], destinations: Sequence[Destination]) -> list[Outcome | RunFailed]:
        """A failure is its own job's outcome, so that it does not matter which jobs were trained together."""
        outcomes: dict[int, Outcome | RunFailed] = {}
        trained: Sequence[Outcome | RunFailed]
        for members in self._cohorts(jobs):
            try:
                trained = self._train([jobs[i] for i in members], [destinations[i] for i in members])
            except Exception as error:
                if len(members) == 1:
                    trained = [_failure(jobs[members[0]], error)]
                else:  # alone, the node at fault names itself
                    trained = [self.train([jobs[i]], [destinations[i]])[0] for i in members]
            finally:
                if not self.planner.keeps_copies:
                    self.planner.discard_copy()
                    self._dp_sgd = None
            outcomes.update(zip(members, trained, strict=True))
        return [outcomes[i] for i in range(len(jobs))]

    def _rows(self, job: Train) -> int:
        return len(self._problem.data.train.shards[job.node])

    def _cohorts(self, jobs: Sequence[Train]) -> Iterator[Sequence[int]]:
        alike = collections.defaultdict(list)
        for i, job in enumerate(jobs):
            if job.privacy:
                yield [i]
                continue
            rule = job.rule
            alike[job.batch_size, job.lr, rule.proximal, rule.correction is None, rule.sharpness].append(i)
        for (batch_size, *_), members in alike.items():
            # Longest first, so that the nodes still training are neighbours in the stack.
            members.sort(key=lambda i: -self._rows(jobs[i]) * jobs[i].epochs)
            yield from cut(members, math.ceil(len(members) / self.planner.width(batch_size)))

    def _train(self, jobs: list[Train], destinations: list[Destination]) -> list[Outcome]:
        problem, lead = self._problem, jobs[0]
        if lead.privacy:
            return [self._train_privately(lead, destinations[0])]
        cohort = self._load(jobs)
        sizes = [self.sizes(job) for job in jobs]
        filled = np.zeros((len(jobs), max(map(len, sizes))), np.int64)
        for i, node_sizes in enumerate(sizes):
            filled[i, : len(node_sizes)] = node_sizes
        table = self._row_table(jobs, filled)
        losses = torch.zeros(filled.shape, dtype=torch.float64, device=self._device)  # no list: see `heap`
        for step, column in enumerate(itertools.zip_longest(*sizes, fillvalue=0)):
            for first, stop, rows, differentiator in self._runs(column, lead.batch_size):
                batch = self._batch(jobs[first:stop], step, table[first:stop, step, :rows])
                part = cohort.part(first, stop)
                loss = descent.step(part, differentiator, batch, problem.settings, lead.rule, lead.lr)
                losses[first:stop, step] = loss
        means = [
            sum(a * b for a, b in zip(node_losses, node_sizes, strict=False)) / max(sum(node_sizes), 1)
            for node_losses, node_sizes in zip(losses.tolist(), sizes, strict=True)
        ]
        return self._finish(cohort, destinations, means, [len(node_sizes) for node_sizes in sizes])

    def _train_privately(self, job: Train, destination: Destination) -> Outcome:
        problem, cohort = self._problem, self._load([job])
        private = self._dp_sgd = self._dp_sgd or DpSgd(problem, self._device)
        steps = private.begin(job)
        batches = (self._batch([job], step, private.sample()) for step in range(steps))
        losses = joined(descent.step(cohort, private, b, problem.settings, job.rule, job.lr) for b in batches)
        (outcome,) = self._finish(cohort, [destination], [float(losses.mean())], [steps])
        return outcome._replace(clip=private.clip)

    def _finish(
        self, cohort: Cohort, destinations: list[Destination], losses: list[float], steps: list[int]
    ) -> list[Outcome]:
        for name in destinations[0]:
            cohort.store(name, [destination[name] for destination in destinations])
        outcomes = []
        for i, loss in enumerate(losses):
            finite = math.isfinite(loss) and bool(np.isfinite(destinations[i]["weights"]).all())
            counts = cohort.counts[i].tolist() if self._problem.settings.keep_optimizer else None
            outcomes.append(Outcome(loss, steps[i], finite, counts))
        return outcomes

    def _load(self, jobs: list[Train]) -> Cohort:
        layout, settings, rule = self._problem.layout, self._problem.settings, jobs[0].rule
        vectors: dict[str, Any] = {"weights": [job.model for job in jobs]}
        if rule.proximal:
            vectors["start"] = vectors["weights"]
        if rule.correction is not None:
            vectors["correction"] = [job.rule.correction for job in jobs]
        states, blank = (
            [job.optimizer_state or {} for job in jobs],
            np.broadcast_to(np.float32(0), layout.parameters),
        )
        for name in descent.moments_of(settings):
            vectors[name] = [state.get(name, blank) for state in states]
        cohort = Cohort.load(layout, vectors, self._device)
        for i, state in enumerate(states):
            if "counts" in state:
                cohort.counts[i] = state["counts"]
        if jobs[0].privacy or descent.needs_gradients(settings, rule):
            cohort.add_zeros("gradients")
        return cohort

    def _row_table(self, jobs: list[Train], filled: Array) -> Array:
        """Row numbers by node, step and place in the batch. `filled` is each batch's size."""
        table = np.zeros((*filled.shape, filled.max(initial=0)), np.int64)
        orders = [self._problem.visits(job) for job in jobs]
        table[np.arange(table.shape[2]) < filled[..., None]] = np.concatenate(orders) if orders else 0
        return table

    def _runs(
        self, column: tuple[int, ...], batch_size: int
    ) -> Iterator[tuple[int, int, int, descent.Differentiator]]:
        """Neighbours whose batches in this step have one size. Nothing is padded, so nothing needs a mask."""
        start = 0
        for rows, run in itertools.groupby(column):
            stop = start + len(list(run))
            if rows:
                differentiator = self.planner.differentiator(batch_size, rows)
                for first in range(start, stop, differentiator.width):
                    yield first, min(first + differentiator.width, stop), rows, differentiator
            start = stop

    def _batch(self, jobs: list[Train], step: int, index: Array) -> Batch:
        problem = self._problem
        return Batch(
            lambda: problem.batch(problem.data.train.rows, index.ravel(), self._device),
            lambda i: streams.stream_seed(problem.seed, jobs[i].node, jobs[i].round, "step", step),
        )


def _failure(job: Train, error: Exception) -> RunFailed:
    failure = RunFailed(f"node {job.node} failed in round {job.round}: {usercode.describe(error)}")
    failure.__cause__ = error
    traceback.clear_frames(error.__traceback__)  # they hold a cohort's tensors, and every node may fail
    return failure


def cut(places: Sequence[int], count: int) -> list[Sequence[int]]:
    """Into runs of about equal length."""
    return [places[k * len(places) // count : (k + 1) * len(places) // count] for k in range(count)]

"""Runs the jobs of many nodes at once, on every core."""

import contextlib
import functools
import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from gossip.learner import Array
from p2pfl import capacity, streams
from p2pfl.config.model import Model
from p2pfl.config.train import Train as Settings
from p2pfl.data.rows import FederatedData
from p2pfl.errors import BadInput, RunFailed
from p2pfl.learning import descent, heap, models
from p2pfl.learning.batched.planner import MAX_WIDTH
from p2pfl.learning.crew import Crew, Order
from p2pfl.learning.effects import Effect
from p2pfl.learning.jobs import Evaluate, Job, Mix, Train, Trained
from p2pfl.learning.problem import pose
from p2pfl.learning.runner import Runner
from p2pfl.learning.sharing import frozen
from p2pfl.learning.trainer import Destination, Outcome, cut

_JOBS_A_PIECE, _MIXES_A_PIECE = 2 * MAX_WIDTH, 128
"""Small enough to keep every process busy, and large enough for the handing over not to count."""
_MIX_ELEMENTS_A_PROCESS = 500_000
"""Less than this is added up sooner than it is handed over."""


class Engine:
    """A job's result does not depend on the other jobs, or on the number of workers. Not thread-safe."""

    def __init__(self, model: Model, train: Settings, data: FederatedData, seed: int) -> None:
        _check_device(train.device)
        with contextlib.ExitStack() as undo:
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            # One thread gives the same bits on any number of cores, and is what makes a fork safe.
            torch.set_num_threads(1)
            self.problem = pose(model, train, data, seed)
            self._runner = Runner(self.problem)
            self._crew = Crew(self._runner)
            undo.callback(self._crew.dismiss)
            layout = self.problem.layout
            self.initial = frozen(layout.read(self.problem.module))
            self.parameters = layout.parameters
            """How many leading entries of a vector are trainable parameters. Buffers follow."""
            self.spans = layout.spans
            self._has_run = False
            heap.keep_freed_memory()
            workers = min(train.workers or capacity.cores(), len(data.train.shards)) - 1
            if workers and train.device == "cpu":
                self._crew.hire(workers, self.initial, _has_accelerator())
            self._undo = undo.pop_all()

    @property
    def trainer(self) -> str:
        """Which trainer is in use and, if it is the plain loop, why."""
        if not self._may_trace():
            return "plain loop" if self.problem.settings.trainer == "reference" else "batched, if it can be"
        with self._planning():
            obstacle = self._runner.trainer.planner.obstacle
        return "batched" if obstacle is None else f"plain loop, because {obstacle}"

    def prepare(self, jobs: Sequence[Job]) -> None:
        """Does ahead of time the tracing that these jobs need, so that processes forked later share it."""
        if self._may_trace():
            trainer = self._runner.trainer
            with self._planning():
                for job in jobs:
                    for rows in set(trainer.sizes(job)) if isinstance(job, Train) else ():
                        trainer.planner.differentiator(job.batch_size, rows)  # type: ignore[union-attr]

    def run(self, jobs: Sequence[Job]) -> list[Any]:
        return list(self.stream(jobs))

    def stream(self, jobs: Sequence[Any]) -> Iterator[Any]:
        """The results of jobs of one kind, in order. Workers go on with the later ones meanwhile."""
        if torch.get_num_threads() != 1:
            torch.set_num_threads(1)
        if not jobs:
            return iter(())
        if type(jobs[0]) is Mix:
            return self._mix(jobs)
        self._has_run = True
        return self._train(jobs) if type(jobs[0]) is Train else self._evaluate(jobs)

    def module(self, vector: Array) -> nn.Module:
        """A fresh module on the CPU, in eval mode."""
        module = models.duplicate(self.problem.module)
        self.problem.layout.write(vector, module)
        return module.eval()

    def close(self) -> None:
        """Vectors that were handed out stay valid."""
        self._undo.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _train(self, jobs: Sequence[Train]) -> Iterator[Trained]:
        settings, shards = self.problem.settings, self.problem.data.train.shards
        kept = descent.moments_of(settings) if settings.keep_optimizer else ()
        sizes = {"weights": len(self.initial)} | dict.fromkeys(kept, self.parameters)

        def destination(_: Train) -> Destination:
            return {name: self._empty(size) for name, size in sizes.items()}

        # A job's fixed costs and its last, odd batch weigh about as much as three steps.
        costs = [job.steps or (len(shards[job.node]) / job.batch_size + 3) * job.epochs for job in jobs]
        return itertools.starmap(_trained, self._run_module(Order("train", destination), jobs, costs))

    def _mix(self, jobs: Sequence[Mix]) -> Iterator[Array | None]:
        arena, count = self._crew.arena, math.ceil(len(jobs) / _MIXES_A_PIECE)
        shared = arena is not None and all(arena.fits(job.vectors[0]) for job in jobs)
        if shared and count < self._crew.size:
            elements = sum(len(job.vectors) * len(job.vectors[0]) for job in jobs)
            count = min(self._crew.size, len(jobs), elements // _MIX_ELEMENTS_A_PROCESS + 1)

        def destination(job: Mix) -> Array:
            return self._empty(len(job.vectors[0])) if shared else np.empty_like(job.vectors[0])

        # Adding a few vectors takes about as long as a step of training.
        pieces = Order("mix", destination).pieces(jobs, [1] * len(jobs), cut(range(len(jobs)), count))
        sums = self._crew.start(pieces, alone=not shared)
        return (frozen(total) if finite else None for total, finite in sums)

    def _evaluate(self, jobs: Sequence[Evaluate]) -> Iterator[dict[str, float]]:
        keys = [(id(job.model), job.split, job.node) for job in jobs]
        distinct = dict(zip(keys, jobs, strict=True))
        costs = [1.0 if node is not None else len(self.problem.data.train.shards) for _, _, node in distinct]
        found = self._run_module(Order("evaluate", lambda _: None), list(distinct.values()), costs)
        by_key = dict(zip(distinct, found, strict=True))
        return (dict(by_key[key][1]) for key in keys)

    def _run_module(self, order: Order, jobs: Sequence[Job], costs: list[float]) -> Iterator[Any]:
        shares = _deal(costs, 1 if self._works_alone else self._crew.size)
        if not self._works_alone:
            cuts = [cut(share, math.ceil(len(share) / _JOBS_A_PIECE)) for share in shares]
            shares = [places for turn in itertools.zip_longest(*cuts) for places in turn if places]
        return self._crew.start(order.pieces(jobs, costs, shares), self._works_alone)

    @functools.cached_property
    def _works_alone(self) -> bool:
        """State outside the module would go its own way in each process, and out of the user's sight."""
        if self._crew.size == 1:
            return True
        with self._planning():
            return self._runner.trainer.planner.effect is Effect.SHARED_STATE

    def _empty(self, size: int) -> Array:
        arena = self._crew.arena
        return arena.empty(size) if arena else np.empty(size, self.initial.dtype)

    def _may_trace(self) -> bool:
        """Beside a GPU, a backward pass here would break autograd and CUDA in processes forked later."""
        return self._has_run or self._crew.size > 1 or not _has_accelerator()

    def _planning(self) -> contextlib.AbstractContextManager[None]:
        return streams.globals_kept(self._runner.device)


def _deal(costs: Sequence[float], processes: int) -> Sequence[Sequence[int]]:
    """The dearest job first, each to the process with the least work so far."""
    shares: list[list[int]] = [[] for _ in range(min(processes, len(costs)))]
    loads = [(0.0, k) for k in range(len(shares))]
    for i in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        load, k = loads[0]
        shares[k].append(i)
        heapq.heapreplace(loads, (load + costs[i], k))
    return shares


def _trained(vectors: Destination, outcome: Outcome | RunFailed) -> Trained:
    if isinstance(outcome, RunFailed):
        raise outcome
    model, state = frozen(vectors.pop("weights")), None
    if outcome.counts is not None:
        state = {name: frozen(vector) for name, vector in vectors.items()}
        state["counts"] = np.array(outcome.counts, np.float32)
    return Trained(model, outcome.loss, outcome.steps, outcome.finite, state, outcome.clip)


def _has_accelerator() -> bool:
    """Counting GPUs asks NVML, which leaves CUDA uninitialised."""
    return torch.cuda.device_count() > 0 or torch.backends.mps.is_built()


def _check_device(name: str) -> None:
    device, count = torch.device(name), torch.cuda.device_count()
    if device.type == "cuda" and (device.index or 0) >= count:
        raise BadInput(f'train.device: torch sees {count} GPUs, so there is no {name}; use "cpu"')

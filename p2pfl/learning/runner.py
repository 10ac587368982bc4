"""Does one process's share of the jobs."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gossip.learner import Array
from p2pfl import streams
from p2pfl.errors import RunFailed
from p2pfl.learning.evaluation import Evaluator
from p2pfl.learning.jobs import Evaluate, Mix, Train
from p2pfl.learning.problem import Problem
from p2pfl.learning.trainer import Destination, Outcome, Trainer

_MIX_BLOCK = 1 << 16
"""Elements summed at a time, so that the running sum stays in cache however large the model."""


class Runner:
    """Each method takes jobs, and the places where their vectors go."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self.device = torch.device(problem.settings.device)
        self.trainer = Trainer(problem, self.device)

    def train(self, jobs: Sequence[Train], destinations: Sequence[Destination]) -> list[Outcome | RunFailed]:
        with streams.globals_kept(self.device), torch.no_grad():
            return self.trainer.train(jobs, destinations)

    def evaluate(self, jobs: Sequence[Evaluate], _: object) -> list[dict[str, float]]:
        with streams.globals_kept(self.device), torch.no_grad():
            if not self.trainer.planner.keeps_copies:
                return [Evaluator(self._problem, self.device)(job) for job in jobs]
            return [self._evaluator(job) for job in jobs]

    def mix(self, jobs: Sequence[Mix], destinations: Sequence[Array]) -> list[bool]:
        with np.errstate(all="ignore"):
            return [_mix(job, total) for job, total in zip(jobs, destinations, strict=True)]

    def differentiates(self, *_: Any) -> bool:
        """False in a fork of a process that has run autograd beside a GPU: torch refuses it there."""
        try:
            with torch.enable_grad():
                torch.ones((), requires_grad=True).backward()
        except RuntimeError:
            return False
        return True

    @functools.cached_property
    def _evaluator(self) -> Evaluator:
        return Evaluator(self._problem, self.device)


def _mix(job: Mix, total: Array) -> bool:
    """Whether the sum is finite."""
    if len(total) > _MIX_BLOCK:
        blocks = [slice(first, first + _MIX_BLOCK) for first in range(0, len(total), _MIX_BLOCK)]
        return all(_mix(Mix([vector[b] for vector in job.vectors], job.weights), total[b]) for b in blocks)
    terms = zip(job.vectors, map(float, job.weights), strict=True)
    np.multiply(*next(terms), out=total)
    term = np.empty_like(total)
    for vector, weight in terms:
        total += np.multiply(vector, weight, out=term)
    return bool(np.isfinite(total).all())

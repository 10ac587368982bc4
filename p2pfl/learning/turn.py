"""One node's turn in one round, as an algorithm sees it."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from gossip.learner import Array
from p2pfl.errors import BadInput, RunFailed
from p2pfl.learning.jobs import Evaluate, Job, LocalRule, PerExample, Train, Trained

if TYPE_CHECKING:
    from p2pfl.learning.learner import NodeLearner

Compute = Callable[[Job], Awaitable[Any]]
PLAIN = LocalRule()


class Turn:
    """Hides private layers and buffers: the vectors that go in and out are the shared parameters."""

    trained: Trained | None = None
    shared: Array
    """The trained model as it travels, with its buffers."""
    private: Array | None = None
    _parameters: Array | None = None

    def __init__(self, learner: NodeLearner, round: int, model: Array) -> None:
        self.node, self.rows, self.round = learner.node, learner.examples, round
        self.lr = learner.course.lr(learner.node, round)
        self.remembered: dict[str, Any] = {}
        self._learner = learner
        self._start = learner.own(model)
        self.shared = model

    async def train(
        self, rule: LocalRule = PLAIN, epochs: int | None = None, batch_size: int | None = None
    ) -> Array:
        """Trains from the round's starting model, and gives the parameters that it ends with."""
        learner = self._learner
        sharing = learner.course.sharing
        if sharing.has_private and rule.correction is not None:
            rule = replace(rule, correction=sharing.widen(rule.correction))
        steps = None if epochs else learner.course.train.steps
        epochs, batch_size = epochs or learner.epochs, batch_size or learner.batch_size
        optimizer = learner.memory.get("optimizer")
        job = Train(
            self.node, self.round, self._start, self.lr, epochs, batch_size, rule, optimizer, steps=steps
        )
        self.trained = trained = await self._within_budget(job)
        if not trained.finite:
            raise diverged(self.node, f"round {self.round}", self.lr)
        self.shared, self.private = sharing.split(trained.model)
        self._parameters = self.shared[: sharing.parameters] if sharing.buffers else self.shared
        return self._parameters

    async def _within_budget(self, job: Train) -> Trained:
        learner, releasing = self._learner, self._learner.course.releasing
        if releasing is None:
            return await learner.compute(job)
        budget = releasing.budget
        if not budget.affords(self.node):
            return Trained(job.model, math.nan, 0, True, None)
        if releasing.per_node:
            return await learner.compute(job)
        release = learner.course.release_of(job)
        if release != budget.releases[self.node] or job.rule.sharpness:
            raise BadInput(
                "privacy.dp per example needs the same epochs and batch size in every round, and no SAM"
            )
        mechanism = budget.mechanism(self.node, self.rows / release.batches)
        clip, seed = learner.memory.get("clip", budget.first_clip), budget.noise_seed(self.node, self.round)
        trained = await learner.compute(job._replace(privacy=PerExample(mechanism, clip, seed)))
        budget.charge(self.node, self.round)
        return trained

    @property
    def reach(self) -> float:
        """How far the SGD steps just taken would move a weight whose gradient is always 1.

        That is lr · steps, or with momentum lr · ‖a‖₁ in FedNova's notation.
        """
        assert self.trained, "reach is known only after training"
        steps, rho = self.trained.steps, self._learner.course.train.momentum
        # A schedule can take the rate below what a float32 can be divided by.
        return max(self.lr * (steps - rho * (1 - rho**steps) / (1 - rho)) / (1 - rho), 1e-30)

    async def starting_loss(self) -> float:
        """The loss of the round's starting model on this node's training rows."""
        releasing = self._learner.course.releasing
        if releasing and not releasing.per_node:
            raise BadInput("privacy.dp per example does not cover an algorithm that uses a node's exact loss")
        return float((await self._learner.compute(Evaluate(self._start, "train", self.node)))["loss"])

    def recall(self, name: str) -> Any:
        """What this node last remembered under `name`; at first, a vector of zeros."""
        return self._learner.memory.get("algorithm", {}).get(name, self._learner.course.sharing.zeros)

    def remember(self, **values: Any) -> None:
        """Keeps arrays or numbers on this node, provided that this turn's update is counted."""
        self.remembered.update(values)

    def with_buffers(self, model: Array | None) -> Array:
        """An update's `model`, if it has one, followed by the trained buffers."""
        buffers = self.shared[self._learner.course.sharing.parameters :]
        if model is None:
            return buffers
        untouched = model is self._parameters and not self._learner.course.releasing
        return self.shared if untouched else np.concatenate([model, buffers])


def diverged(node: int, when: str, lr: float) -> RunFailed:
    return RunFailed(
        f"node {node}: the loss diverged in {when}; lower train.lr (it was {lr:.3g}) or scale the data"
    )

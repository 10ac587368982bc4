"""The learning side of a node: it turns a protocol's calls into jobs for the engine."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from gossip.learner import Array, State, Update
from p2pfl.config.train import of_node
from p2pfl.learning import jobs, stopping
from p2pfl.learning.algorithms.swa import current
from p2pfl.learning.turn import Compute, Turn, diverged

if TYPE_CHECKING:
    from p2pfl.learning.course import Course


class NodeLearner:
    """Implements `gossip.learner.Learner`."""

    def __init__(self, course: Course, node: int, compute: Compute) -> None:
        self.course, self.node, self.compute = course, node, compute
        self.examples = len(course.data.train.shards[node])
        # Protocols weigh a node by its rows. Privacy per node wants each to count the same.
        self.rows = min(self.examples, 1) if course.releasing and course.releasing.per_node else self.examples
        self.epochs = of_node(course.train.epochs, node)
        self.batch_size = of_node(course.train.batch_size, node)
        self.memory: dict[str, Any] = {}
        self.personal: Array | None = None
        """After `conclude`, this node's own full vector; None if nothing is personal."""
        self._unsettled: tuple[dict[str, Any], dict[str, Any]] | None = None
        self._train_loss = (0, math.nan)

    def initial(self) -> State:
        return self.course.initial

    def own(self, model: Array) -> Array:
        """A shared vector joined with this node's private layers."""
        return self.course.sharing.whole(model, self.memory.get("private"))

    async def train(self, round: int, state: State) -> Any:
        """An update; or, where noise is shared out, one that only a secure sum can finish."""
        course, sharing = self.course, self.course.sharing
        turn = Turn(self, round, state["model"])
        update = await course.algorithm.update(turn, sharing.without_buffers(state))
        if course.releasing:
            turn.shared = state["model"]  # trained buffers would say what the node has seen
        if sharing.buffers:
            update = update | {"model": turn.with_buffers(update.get("model"))}
        if course.train.patience:
            update = update | stopping.report(await self._validation_loss(current(state)))
        for value in update.values():
            # The engine has checked the model that it trained, but not what was derived from it.
            if value is not turn.shared and not np.isfinite(value).all():
                raise diverged(self.node, f"round {round}", turn.lr)

        own: dict[str, Any] = {} if turn.private is None else {"private": turn.private}
        if turn.trained and turn.trained.steps:
            self._train_loss = (round, turn.trained.loss)
            if turn.trained.optimizer_state is not None:
                own["optimizer"] = turn.trained.optimizer_state
            if turn.trained.clip is not None:
                own["clip"] = turn.trained.clip
        self._unsettled = (own, turn.remembered)
        if course.releasing:
            trained = bool(turn.trained and turn.trained.steps)
            return course.releasing.release(self.node, round, state, update, trained)
        return update

    def settle(self, counted: bool) -> None:
        if self._unsettled is None:
            return
        (changes, remembered), self._unsettled = self._unsettled, None
        # The algorithm's memory mirrors the shared state, so it moves only when that does.
        # Private layers are nobody else's concern: a straggler keeps what it learned.
        if counted and remembered:
            changes["algorithm"] = self.memory.get("algorithm", {}) | remembered
        if changes:
            self.memory = self.memory | changes

    async def combine(
        self, round: int, state: State, updates: list[Update], weights: list[float], share: float = 1.0
    ) -> State | None:
        if len(updates) == 1 and updates[0].get("model") is state["model"]:
            return state  # a node with no rows that heard from nobody
        course = self.course
        if not self.rows and len(updates) > 1:
            # A listener's own part is a bare model, and the algorithm's step may want more.
            updates = [updates[1] | updates[0], *updates[1:]]
        if course.defence:
            mean = await course.defence.combine(self, state, updates, weights)
        else:
            mean = await course.algorithm.combine(updates, weights, self.compute)
        following = None if mean is None else course.step(round, state, mean, share)
        if course.defence and mean and following:
            return following | course.defence.step(state, mean)
        return following

    async def measure(self, round: int, state: State) -> dict[str, float]:
        course = self.course
        trained_in, loss = self._train_loss
        metrics = {"train_loss": loss} if trained_in == round else {}
        if self.node in course.evaluated:
            every = course.train.evaluate_every
            if (every and round % every == 0) or round >= course.rounds or self.converged(state):
                model = self.own(current(state))
                metrics |= await self.compute(jobs.Evaluate(model))
                metrics |= await self._local_metrics(model)
        return metrics

    def converged(self, state: State) -> bool:
        patience = self.course.train.patience
        return bool(patience and state.get("stale_rounds", 0) >= patience) or "exhausted" in state

    def result(self, state: State) -> Array:
        # A run that is still improving delivers its newest model, which no round has judged yet.
        return state["best_model"] if state.get("stale_rounds") else current(state)

    async def conclude(self, model: Array) -> dict[str, float]:
        course = self.course
        if not course.personalised:
            return await self._local_metrics(model) if self.node in course.evaluated else {}
        model = self.own(model)
        if course.train.finetune_epochs and self.examples:
            lr, epochs = of_node(course.train.lr, self.node), course.train.finetune_epochs
            job = jobs.Train(self.node, course.rounds + 1, model, lr, epochs, self.batch_size)
            tuned = await self.compute(job)
            if not tuned.finite:
                raise diverged(self.node, "fine-tuning", lr)
            model = tuned.model
        self.personal = model
        return await self._local_metrics(model)

    async def _local_metrics(self, model: Array) -> dict[str, float]:
        if not len(self.course.data.test.shards[self.node]):
            return {}
        metrics = await self.compute(jobs.Evaluate(model, "test", self.node))
        return {f"local_{name}": value for name, value in metrics.items()}

    async def _validation_loss(self, model: Array) -> float | None:
        validation = self.course.data.validation
        if not validation or not len(validation.shards[self.node]):
            return None
        return float((await self.compute(jobs.Evaluate(self.own(model), "validation", self.node)))["loss"])

"""What the nodes of a run share: the algorithm, the rates, and the step from updates to the next state."""

import contextlib
import itertools
import math
from collections.abc import Container
from typing import TYPE_CHECKING, Any

import numpy as np

from gossip.learner import Array, State, Update
from p2pfl.config.algorithm import Algorithm, check_combination
from p2pfl.config.train import Train, of_node
from p2pfl.errors import BadInput
from p2pfl.learning import algorithms, jobs, stopping
from p2pfl.learning.algorithms.fedavg import FedAvg
from p2pfl.learning.algorithms.swa import Swa, current
from p2pfl.learning.learner import NodeLearner
from p2pfl.learning.schedules import lr_factor
from p2pfl.learning.sharing import Sharing, frozen
from p2pfl.learning.turn import Compute
from p2pfl.privacy.accounting import Release
from p2pfl.privacy.budget import Budget
from p2pfl.privacy.layers import refuse_batch_statistics
from p2pfl.privacy.releasing import Releasing

if TYPE_CHECKING:
    from p2pfl.config.experiment import Experiment
    from p2pfl.data.rows import FederatedData
    from p2pfl.learning.attacks.defences import RobustRule
    from p2pfl.learning.engine import Engine
    from p2pfl.privacy.protection import Protection

_EVALUATION_STREAM = int.from_bytes(b"eval")


class Course:
    def __init__(
        self,
        train: Train,
        algorithm: Algorithm,
        engine: Engine,
        data: FederatedData,
        rounds: int,
        seed: int,
        protocol_name: str = "aggregator",
    ) -> None:
        self.train, self.engine, self.data, self.rounds = train, engine, data, rounds
        self.algorithm = algorithms.build(algorithm)
        try:
            # Only now is it known what a "code.py:Name" derives from.
            check_combination(algorithm.model_copy(update={"name": self.algorithm}), train, protocol_name)
        except ValueError as error:
            raise BadInput(str(error)) from error
        self._has_outer_step = type(self.algorithm).step is not FedAvg.step
        self.releasing: Releasing | None = None
        self.defence: RobustRule | None = None
        self._has_combiner = has_combiner = type(self.algorithm).combine is not FedAvg.combine
        if (protocol_name == "push-sum" and self._has_outer_step) or (
            protocol_name in ("push-sum", "relay-sum") and has_combiner
        ):
            raise BadInput(
                f"algorithm.name: {protocol_name} only adds models up, so this algorithm's own "
                'step or combine cannot work; set protocol.name to "gossip" or "aggregator"'
            )
        if train.patience and not (data.validation and any(map(len, data.validation.shards))):
            raise BadInput("train.patience needs validation rows; raise data.validation")
        self.sharing = Sharing(engine.initial, engine.parameters, engine.spans, train.private)
        self.swa = Swa(algorithm, algorithm.swa_start, rounds) if algorithm.swa_start else None
        self.personalised = self.sharing.has_private or train.finetune_epochs > 0

        nodes = len(data.train.shards)
        self._ranking = np.random.default_rng([seed, _EVALUATION_STREAM]).permutation(nodes).tolist()
        self.evaluated: set[int] = set()
        self.evaluate_without(())
        model = self.sharing.initial
        self.initial: State = {**self.algorithm.initial(model[: self.sharing.parameters]), "model": model}

    def protect(self, experiment: Experiment, protection: Protection, cohort: int) -> None:
        """Applies the `[privacy]` table, before any node exists."""
        privacy, aggregated = experiment.privacy, experiment.protocol.name == "aggregator"
        if privacy.secure and self._has_combiner:
            raise BadInput(
                "privacy.secure gives only the updates' mean, but this algorithm has its own `combine`"
            )
        protection.cuts = self.sharing.cuts
        if dp := privacy.dp:
            refuse_batch_statistics(self.engine.module(self.engine.initial), dp.level)
            per_node = dp.level == "node"
            releases = {
                job.node: Release() if per_node else self.release_of(job) for job in self.first_jobs()
            }
            shared = per_node and privacy.secure and aggregated
            protection.budget = Budget(dp, releases, self.rounds, protection.ledger, experiment.seed, shared)
            self.releasing = Releasing(protection.budget, self.sharing.parameters, cohort, aggregated)
            self.initial = self.initial | self.releasing.initial

    def defend(self, rule: RobustRule) -> None:
        if self._has_combiner:
            raise BadInput("[defence] takes the place of this algorithm's own `combine`; leave one out")
        self.defence = rule

    def release_of(self, job: jobs.Train) -> Release:
        batches = math.ceil(len(self.data.train.shards[job.node]) / job.batch_size)
        return Release(batches, batches * job.epochs)

    def learner(self, node: int, compute: Compute) -> NodeLearner:
        return NodeLearner(self, node, compute)

    def never_evaluate(self, nodes: Container[int]) -> None:
        self._ranking = [node for node in self._ranking if node not in nodes]
        self.evaluate_without(())

    def evaluate_without(self, down: Container[int]) -> None:
        """Fills the places of these nodes in the evaluated sample with the next in a seeded ranking."""
        present = (node for node in self._ranking if node not in down)
        self.evaluated = set(itertools.islice(present, self.train.evaluate_nodes))

    def whole(self, vector: Array) -> Array:
        """The engine's vector for a shared one. Private layers get their initial, untrained values."""
        return self.sharing.whole(vector)

    def lr(self, node: int, round: int) -> float:
        usual = of_node(self.train.lr, node)
        if self.swa and round >= self.swa.first:
            return self.swa.lr(round, usual)
        return usual * lr_factor(self.train, round, self.rounds)

    def first_jobs(self) -> list[jobs.Train]:
        """What each node that has rows will ask for in round 1. Nothing is trained."""
        found = []

        async def intercept(job: jobs.Job) -> Any:
            if isinstance(job, jobs.Train):
                found.append(job)
                raise _Intercepted
            return self.engine.run([job])[0]

        for node, shard in enumerate(self.data.train.shards):
            if len(shard):
                with contextlib.suppress(_Intercepted, StopIteration):
                    self.learner(node, intercept).train(1, self.initial).send(None)
        return found

    def step(self, round: int, state: State, mean: Update, share: float = 1.0) -> State | None:
        """The next state from the combined update alone, or None if it is not finite."""
        changes = self._outer_step(state, mean, share) if self._has_outer_step else {"model": mean["model"]}
        if changes is None:
            return None
        if self.swa:
            changes |= self.swa.step(round, state, changes["model"])
        if self.train.patience:
            changes |= stopping.step(state, mean, current(state))
        return state | (self.releasing.step(state, mean, changes) if self.releasing else changes)

    def _outer_step(self, state: State, mean: Update, share: float) -> State | None:
        """Buffers go around the algorithm: momentum could make a running variance negative."""
        sharing = self.sharing
        if sharing.buffers:
            rest, buffers = np.split(mean["model"], [-sharing.buffers])
            state, mean = sharing.without_buffers(state), mean | {"model": rest}
        with np.errstate(all="ignore"):
            changes = self.algorithm.step(state, mean, share)
        model = np.asarray(changes["model"], dtype=sharing.initial.dtype)
        if not np.isfinite(model).all():
            return None
        return changes | {"model": frozen(np.concatenate([model, buffers]) if sharing.buffers else model)}


class _Intercepted(Exception):
    """Ends a rehearsed turn at its training job."""

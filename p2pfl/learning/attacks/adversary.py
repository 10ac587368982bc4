"""Puts an attack into a simulation: who attacks, their poisoned rows, and what is measured."""

import dataclasses
import functools
from typing import Any

import numpy as np
import torch

from gossip.learner import Array, State, Update
from p2pfl import usercode
from p2pfl.config.experiment import Experiment
from p2pfl.config.train import of_node
from p2pfl.data.rows import FederatedData, Split, TensorRows
from p2pfl.errors import BadInput
from p2pfl.learning.attacks.membership import membership_auc
from p2pfl.learning.attacks.misbehaviour import BUILT_IN, Backdoor, Misbehaviour, Move
from p2pfl.learning.course import Course
from p2pfl.learning.jobs import Evaluate, Train
from p2pfl.learning.learner import NodeLearner
from p2pfl.learning.sharing import frozen
from p2pfl.learning.turn import Compute

_STREAM = int.from_bytes(b"evil")
_SPIED_ON = 16
_ROWS_AT_THE_END, _ROWS_IN_A_ROUND = 5000, 500


@dataclasses.dataclass(frozen=True)
class _WithTriggers(FederatedData):
    triggered: Split | None = None
    """The test rows of the other classes, stamped and given the target label."""


class Adversary:
    def __init__(self, experiment: Experiment, data: FederatedData) -> None:
        self.settings, self.seed = experiment.attack, experiment.seed
        self.aggregated = experiment.protocol.name == "aggregator"
        self.sees_updates = self.settings.membership and not experiment.privacy.secure
        self.attack = usercode.instance(
            "attack.name", self.settings.name, BUILT_IN, Misbehaviour, __package__
        )
        self.attack.settings = self.settings
        holders = [node for node, shard in enumerate(data.train.shards) if len(shard)]
        self.attackers = self._choose(holders)
        self._honest = [node for node in holders if node not in self.attackers]
        if not self._honest:
            raise BadInput("attack: no honest node with rows is left; lower attack.fraction or attack.nodes")
        self.data = self._poisoned(data)
        self._spied: tuple[int, object, Any] = (0, None, None)

    def learner(self, course: Course, node: int, compute: Compute) -> NodeLearner:
        return (_Attacker if node in self.attackers else _Observed)(course, node, compute, self)

    def figures(self, course: Course, module: torch.nn.Module, last: dict[str, Any]) -> dict[str, Any]:
        """For summary.json: of the final model, and of the honest nodes in their `last` evaluated round."""
        model = course.engine.problem.layout.read(module)
        figures: dict[str, Any] = {"attackers": sorted(self.attackers)} if self.attackers else {}
        if isinstance(self.attack, Backdoor):
            (scores,) = course.engine.run([Evaluate(model, "triggered")])
            figures["backdoor_success"] = scores.get("accuracy")
        if self.settings.membership:
            members = np.concatenate([self.data.train.shards[node] for node in self._honest])
            figures["membership_auc"] = membership_auc(course.engine, model, members, _ROWS_AT_THE_END)
        by_nodes = ("backdoor_success", "sent_membership_auc")
        return figures | {f"node_{name}": last[name] for name in by_nodes if last.get(name) is not None}

    def rng(self, *key: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, _STREAM, len(key), *key])

    def honest_updates(self, course: Course, round: int, model: Array) -> Array:
        """The attacker knows every node's rows, so it needs no message from them and no virtual time."""
        if self._spied[0] != round or self._spied[1] is not model:
            start, train, jobs = course.whole(model), course.train, []
            for node in sorted(self.rng(round).permutation(self._honest)[:_SPIED_ON].tolist()):
                sizes = of_node(train.epochs, node), of_node(train.batch_size, node)
                jobs.append(Train(node, round, start, course.lr(node, round), *sizes, steps=train.steps))
            trained = np.array([course.sharing.split(each.model)[0] for each in course.engine.run(jobs)])
            self._spied = (round, model, frozen((trained - model)[:, : course.sharing.parameters]))
        return self._spied[2]

    def _choose(self, holders: list[int]) -> frozenset[int]:
        settings = self.settings
        if settings.name == "none":
            return frozenset()
        if settings.nodes is None:
            count = round(settings.fraction * len(holders))
            if settings.fraction and not count:
                raise BadInput(f"attack.fraction: {settings.fraction:g} of {len(holders)} nodes is no node")
            return frozenset(self.rng().permutation(holders)[:count].tolist())
        if strangers := set(settings.nodes).difference(holders):
            raise BadInput(f"attack.nodes: there is no node {min(strangers)} with rows")
        return frozenset(settings.nodes)

    def _poisoned(self, data: FederatedData) -> FederatedData:
        attack, rows, test = self.attack, data.train.rows, data.test.rows
        if type(attack).poison is Misbehaviour.poison:
            attack.prepare(data, self.attackers)
            return data
        if not (isinstance(rows, TensorRows) and isinstance(test, TensorRows)):
            raise BadInput("attack.name: only rows in memory can be poisoned; give the data as arrays")
        attack.prepare(data, self.attackers)
        x, y = rows.x.clone(), rows.y.clone()
        for node in sorted(self.attackers):
            shard = data.train.shards[node]
            try:
                places = torch.from_numpy(shard)
                x[places], y[places] = attack.poison(*rows.take(shard), self.rng(0, node))
            except Exception as error:
                raise BadInput(f"attack.name: poison failed: {usercode.describe(error)}") from error
        fields: dict[str, Any] = vars(data) | {"train": Split(TensorRows(x, y), data.train.shards)}
        if isinstance(attack, Backdoor):
            x, y = test.take(np.flatnonzero((test.y != attack.target).reshape(len(test), -1).any(1)))
            fields["triggered"] = Split(TensorRows(attack.stamped(x), torch.full_like(y, attack.target)), [])
        return _WithTriggers(**fields)


class _Attacker(NodeLearner):
    """Lies only in what it sends. It mixes, relays and aggregates as the protocol says."""

    def __init__(self, course: Course, node: int, compute: Compute, adversary: Adversary) -> None:
        super().__init__(course, node, compute)
        self._adversary = adversary
        self._forged: Array | None = None
        self._true: Update = {}

    async def train(self, round: int, state: State) -> Update:
        adversary, course = self._adversary, self.course
        true = await super().train(round, state)
        if not isinstance(true, dict):
            raise BadInput("attack.name: an update whose noise is shared out under masks cannot be forged")
        if np.shape(true.get("model", ())) != state["model"].shape:
            raise BadInput("attack.name: attacks forge models, and this algorithm's update holds none")
        count, model = course.sharing.parameters, true["model"].copy()
        start = state["model"][:count]
        honest = functools.partial(adversary.honest_updates, course, round, state["model"])
        move = Move(self.node, round, model[:count] - start, adversary.rng(round, self.node), honest)
        with np.errstate(all="ignore"):
            model[:count] = start + adversary.attack.forge(move)
        self._true, self._forged = true, frozen(model)
        return true | {"model": model}

    async def combine(
        self, round: int, state: State, updates: list[Update], weights: list[float], share: float = 1.0
    ) -> State | None:
        if not self._adversary.aggregated and updates[0].get("model") is self._forged:
            # Else it would wreck the model that it attacks from.
            updates = [updates[0] | {"model": self._true["model"]}, *updates[1:]]
        return await super().combine(round, state, updates, weights, share)

    async def measure(self, round: int, state: State) -> dict[str, float]:
        return {}


class _Observed(NodeLearner):
    """An honest node, with the attack's figures beside its own."""

    def __init__(self, course: Course, node: int, compute: Compute, adversary: Adversary) -> None:
        super().__init__(course, node, compute)
        self._adversary = adversary
        self._sent: Array | None = None

    async def train(self, round: int, state: State) -> Update:
        update = await super().train(round, state)
        if self._adversary.sees_updates and np.shape(update.get("model")) == state["model"].shape:
            self._sent = update["model"]
        return update

    async def measure(self, round: int, state: State) -> dict[str, float]:
        course, sent, self._sent = self.course, self._sent, None
        metrics = await super().measure(round, state)
        if "loss" not in metrics:
            return metrics
        if isinstance(self._adversary.attack, Backdoor):
            scores = await self.compute(Evaluate(self.own(self.result(state)), "triggered"))
            metrics |= {"backdoor_success": scores["accuracy"]} if "accuracy" in scores else {}
        if sent is not None:
            shard = course.data.train.shards[self.node]
            found = membership_auc(course.engine, course.whole(sent), shard, _ROWS_IN_A_ROUND)
            metrics |= {} if found is None else {"sent_membership_auc": found}
        return metrics

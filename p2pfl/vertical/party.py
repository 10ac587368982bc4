"""One party from start to end: greet, align rows, train round by round, and keep a part of the model."""

import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np

from gossip.actor import Actor
from gossip.closing import Deliver, Mean
from gossip.driver import Start
from gossip.learner import Array, State
from p2pfl.config.experiment import Experiment
from p2pfl.errors import BadInput
from p2pfl.vertical.alignment import align
from p2pfl.vertical.holding import TEST, Holding
from p2pfl.vertical.kmeans import KMeans
from p2pfl.vertical.link import Link
from p2pfl.vertical.method import Method, Metrics
from p2pfl.vertical.parts import Part, check_one_model
from p2pfl.vertical.regression import Regression
from p2pfl.vertical.secureboost import SecureBoost
from p2pfl.vertical.sums import masked_sum
from p2pfl.vertical.transfer import Transfer

METHODS: dict[str, type[Method]] = {
    "secureboost": SecureBoost,
    "linear": Regression,
    "logistic": Regression,
    "kmeans": KMeans,
    "transfer": Transfer,
}
# A run can stop when one party has saved a round and another has not, so each keeps its last few.
_STATES_KEPT = 3


class Party:
    """Both the protocol and the learner of a node."""

    def __init__(self, experiment: Experiment, names: list[str], own: Holding, trained: Part | None) -> None:
        self._experiment = experiment
        self._names = names
        self._own = own
        self._trained = trained
        self._metrics: Metrics = {}
        self.personal: dict[str, Any] = {}
        """This party's part of the model or, at the leader of a joint prediction, the outputs."""

    def join(self, actor: Actor, start: Start) -> Party:
        self._states: dict[int, State] = dict(start.snapshot["states"]) if start.snapshot else {}
        self._first_unrecorded, trained = start.round, self._trained
        leads = trained["leader"] == actor.node if trained else self._own.y is not None
        self._link = Link(actor, self._names, (leads, tuple(self._states), trained and trained["token"]))
        return self

    async def run(self, deliver: Deliver) -> None:
        link = self._link
        try:
            leads, saved, tokens = zip(*await link.open(), strict=True)
            check_one_model(tokens)
            leader = leader_of(self._experiment, self._names, leads)
            rows = await align(link, leader, self._own.ids)
            link.actor.log("aligned", own=len(self._own.ids), shared=len(rows))
            if self._trained:
                await self._predict(self._trained, leader, rows)
            else:
                await self._train(leader, rows, max(set.intersection(*map(set, saved)), default=0))
        except BadInput:
            await link.flush()  # so that the others can come to the same conclusion
            raise
        await link.close()
        self._metrics["shared_rows"] = len(rows)
        await deliver(Mean(np.zeros(0), len(rows), len(link.parties), leader))

    async def conclude(self, model: Array) -> Metrics:
        return self._metrics

    async def _train(self, leader: int, rows: Array, done: int) -> None:
        link, experiment, own = self._link, self._experiment, self._own
        actor, settings = link.actor, experiment.model
        method = METHODS[settings.name](link, leader, settings, experiment.seed, own, *self._divide(rows))
        await method.prepare()
        state = self._states[done] if done else await method.initial()
        for round in range(done + 1, experiment.rounds + 1):
            actor.round = round
            await actor.driver.reach(round, "start")
            await link.exchange("round", round)
            state, metrics = await method.step(round, state)
            for phase in ("trained", "sending", "combined"):
                await actor.driver.reach(round, phase)
            recent = {at: kept for at, kept in self._states.items() if round - _STATES_KEPT < at < round}
            self._states = recent | {round: state}
            if round >= self._first_unrecorded:
                actor.driver.completed(round, metrics, {"round": round, "state": {}, "states": self._states})
        part, self._metrics = await method.finish(state)
        self.personal = {
            "model": settings.name,
            "token": await link.decided(leader, "token", secrets.token_hex(8)),
            "party": link.me,
            "parties": len(link.parties),
            "leader": leader,
            "schema": own.schema.model_dump(),
        } | part

    def _divide(self, rows: Array) -> tuple[Array, Array]:
        """The training rows and the test rows: those of the test files, else a seeded fifth."""
        data = self._experiment.data
        testing = np.array([self._own.ids[row].startswith(TEST) for row in rows])
        order = np.random.default_rng([self._experiment.seed, *b"data"]).permutation(np.flatnonzero(~testing))
        used = np.sort(order[: data.limit])
        if data.test is None and data.task != "clustering":
            testing[order[: len(used) // 5]] = True
        train, test = rows[used[~testing[used]]], rows[testing]
        if not len(train) or not (len(test) or (data.test is None and data.task == "clustering")):
            raise BadInput(
                f"the parties share {len(train)} training rows and {len(test)} test rows, which is too few; "
                "check data.id and data.test"
            )
        return train, test

    async def _predict(self, part: Part, leader: int, rows: Array) -> None:
        link, method = self._link, METHODS[part["model"]]
        link.actor.round = 1
        own = await link.compute(method.contribution, part, self._own.values[rows])
        if method.additive:
            shares = [await masked_sum(link, leader, "contribution", own)]
        elif link.me == leader:
            shares = [own if p == leader else await link.receive(p, "contribution") for p in link.parties]
        else:
            link.send(leader, "contribution", own)
        if link.me == leader:
            outputs, order = await link.compute(method.outputs, part, shares, len(rows)), np.argsort(rows)
            self.personal = {"ids": [self._own.ids[row] for row in rows[order]], "outputs": outputs[order]}
        link.actor.driver.completed(1, {}, {"round": 1, "state": {}, "states": {}})


def leader_of(experiment: Experiment, names: Sequence[str], leads: Sequence[bool]) -> int:
    """The one party that has the label; for clustering, the first."""
    holders, label = [party for party, has in enumerate(leads) if has], experiment.data.label
    if experiment.model.name == "kmeans":
        return 0
    if label is None and not holders:
        raise BadInput("set data.label to the column to predict, which exactly one party must hold")
    if len(holders) != 1:
        found = " and ".join(names[party] for party in holders) + " have" if holders else "no party has"
        raise BadInput(f"{found} the column {label!r}; exactly one party must hold data.label")
    return holders[0]

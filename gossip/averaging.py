"""Gossip averaging, X ← W · train(X): D-PSGD (Lian et al., 2017) with local epochs."""

import functools
from typing import Any, NamedTuple

import numpy as np

from gossip.actor import Actor
from gossip.closing import Closing, Deliver
from gossip.driver import Start
from gossip.joining import Joining
from gossip.learner import Array, Learner, State, Update
from gossip.neighbourhood import GossipRules, Neighbourhood
from topologies.weights import edge_weight


class Offer(NamedTuple):
    rows: int
    total: int
    """The rows of the sender and its partners. Sending it lets both ends compute the edge's weight."""
    update: Update | None


class Gossip:
    def __init__(self, actor: Actor, learner: Learner, rules: GossipRules, start: Start) -> None:
        self.actor = actor
        self.learner = learner
        self.rules = rules
        self.start = start
        self.neighbourhood = Neighbourhood(actor, rules, learner.rows, start.round)
        self.carried: dict[str, Any] = {}
        """What a variant of the protocol carries from round to round."""
        self._joining = Joining(actor)
        self._closing = Closing(actor, self.neighbourhood)

    async def run(self, deliver: Deliver) -> None:
        actor, learner, driver = self.actor, self.learner, self.actor.driver
        round, state, contributes = await self._begin()
        while True:
            actor.round = round
            self._joining.current = (round, state)
            self.neighbourhood.advance(round)
            await driver.reach(round, "start")
            if round > self.rules.rounds:
                break
            update = await learner.train(round, state) if learner.rows else None
            await driver.reach(round, "trained")
            if self.rules.deadline is not None:
                # A slow node misses rounds. If it kept its own count it would never be in time again.
                actor.round = round = self.neighbourhood.newest_round
                self.neighbourhood.advance(round)
            state = await self.mix(round, state, update)
            del update  # a simulation holds every node's, so it should not outlive the round
            await driver.reach(round, "combined")
            learner.settle(True)
            metrics = await learner.measure(round, state)
            snapshot = {"round": round, "state": state, "memory": learner.memory, "carried": self.carried}
            driver.completed(round, metrics, snapshot)
            round, contributes = round + 1, True
        await self._close(learner.result(state), learner.rows if contributes else 0, deliver)

    async def _close(self, model: Array, rows: int, deliver: Deliver) -> None:
        """Goes on for as long as the driver keeps the node up, since others may not have finished."""
        while True:
            result, stamp = await self._closing.average(model, rows)
            await deliver(result)
            await self.actor.until(functools.partial(self.actor.members.changed_since, stamp))
            await deliver(None)

    async def mix(self, round: int, state: State, update: Update | None) -> State:
        await self.neighbourhood.meet()
        partners = self.neighbourhood.partners()
        own = self.offer(partners, update)
        received = await self.neighbourhood.exchange(dict.fromkeys(partners, own))
        return await self.average(round, state, own, received)

    def offer(self, partners: list[int], update: Update | None) -> Offer:
        rows = self.neighbourhood.rows
        return Offer(self.learner.rows, self.learner.rows + sum([rows[peer] for peer in partners]), update)

    async def average(self, round: int, state: State, own: Offer, offers: dict[int, Any]) -> State:
        """Applies this node's row of W. A missing neighbour's weight stays with the node itself."""
        updates, weights = [own.update or {"model": state["model"]}], [0.0]
        for peer, (rows, total, update) in offers.items():
            if update is not None and alike(self.actor, peer, update, updates[0]):
                updates.append(update)
                weights.append(edge_weight(rows, own.total, total))
        weights[0] = 1 - sum(weights)
        combined = await self.learner.combine(round, state, updates, weights)
        if combined is not None:
            return combined
        sound = {peer: offer for peer, offer in offers.items() if accept(self.actor, peer, offer[2] or {})}
        # Finite updates can still overflow. Keeping the old state lets the next training name the cause.
        return await self.average(round, state, own, sound) if len(sound) < len(offers) else state

    async def _begin(self) -> tuple[int, State, bool]:
        """The first round and state, and whether that state holds anything that only this node learnt."""
        round, snapshot, _, joining = self.start
        state = snapshot["state"] if snapshot else self.learner.initial()
        if snapshot:
            self.learner.memory = snapshot["memory"]
        self.start = Start(round)  # lets the old vectors go
        if not joining:
            self.carried = snapshot["carried"] if snapshot else {}
            return round, state, True
        self.actor.round = round
        neighbours = self.rules.overlay.base_neighbours(self.actor.node)
        if current := await self._joining.catch_up(round, neighbours):
            return *current, False
        return round, state, True


def alike(actor: Actor, peer: int, update: Update, like: Update) -> bool:
    """Whether a real peer's update has every entry of `like`, in the same shape. If not, it is refused."""
    if actor.refuse and any(
        key not in update or np.shape(update[key]) != np.shape(like[key]) for key in like
    ):
        actor.refuse(peer, "an update that lacks an entry, or has one of another shape")
        return False
    return True


def accept(actor: Actor, peer: int, update: Update) -> bool:
    """Whether every number in a peer's update is finite. If not, the log names the peer."""
    finite = all(np.isfinite(value).all() for value in update.values())
    if not finite:
        actor.log("refused", peer=peer, reason="its update is not finite")
    return finite

"""Gossip averaging under masks: each node learns its neighbours' part of its row of W as one sum."""

import itertools
from typing import Any

from gossip.actor import Actor
from gossip.averaging import Gossip
from gossip.driver import Start
from gossip.learner import Learner, State, Update
from gossip.neighbourhood import GossipRules
from gossip.secure.closing import SecureClosing
from gossip.secure.sender import Secrecy
from gossip.secure.summation import SecureSum, Total
from topologies.weights import edge_weight

LISTENING_ROUNDS = 3


class SecureGossip(Gossip):
    def __init__(
        self, actor: Actor, learner: Learner, rules: GossipRules, start: Start, secrecy: Secrecy
    ) -> None:
        super().__init__(actor, learner, rules, start)
        self._sum = SecureSum(actor, secrecy)
        self._offered: list[list[str]] = []
        self._closing = SecureClosing(actor, self.neighbourhood, self._sum, self._last_mixed)
        # A node's model may be its plain update, or differ by one from a sum that the asker has seen.
        actor.serve(
            "fetch", lambda _: self._joining.current and (self._joining.current[0], learner.initial())
        )

    async def mix(self, round: int, state: State, update: Update | None) -> State:
        updates, weights = [update or {"model": state["model"]}], [1.0]
        # The closing average takes the last mixing's place: a node that saw both could subtract them.
        total = await self._sum_of_neighbours(round, update) if round < self.rules.rounds else None
        if total:
            updates.append(total.mean())
            weight = sum(total.weights.values())
            weights = [1 - weight, weight]
        state = await self.learner.combine(round, state, updates, weights) or state
        if total:
            self.carried = {"mixed": self.learner.result(state)}
        return state

    async def _sum_of_neighbours(self, round: int, update: Update | None) -> Total | None:
        await self.neighbourhood.meet()
        partners = self.neighbourhood.partners()
        own = self.offer(partners, None if update is None else {})
        if update is not None:
            if len(self._offered) > 1:  # a neighbour may still be adding up the round before this
                self._sum.withdraw(self._offered.pop(0))
            self._offered.append([_label(round, peer) for peer in partners])
            self._sum.offer(self._offered[-1], update, public=False)
        offers = await self._exchange(partners, own)
        weights = {peer: edge_weight(rows, own.total, total) for peer, (rows, total, _) in offers.items()}
        total = await self._add_up(round, weights)
        if not total:
            self.actor.log("sum skipped")
        return total

    async def _begin(self) -> tuple[int, State, bool]:
        """A node that joins sits one round out, and takes its neighbours' mean update for its model."""
        actor, learner, snapshot = self.actor, self.learner, self.start.snapshot
        round, state, contributes = await super()._begin()
        if contributes:
            return round, state, True
        if snapshot:
            state, self.carried = snapshot["state"], snapshot["carried"]
        for failures in range(LISTENING_ROUNDS):
            if round > self.rules.rounds:
                return round, state, False
            actor.round, metrics = round, {}
            self.neighbourhood.advance(round)
            total = await self._listen(round, 4 * failures) if round < self.rules.rounds else None
            if total:
                state = state | {"model": total.mean()["model"]}
                self.carried = {"mixed": learner.result(state)}
                metrics = await learner.measure(round, state)
            # A scheduled partition holds the others back until every node has completed its rounds.
            snapshot = {"round": round, "state": state, "memory": learner.memory, "carried": self.carried}
            actor.driver.completed(round, metrics, snapshot)
            round += 1
            if total:
                return round, state, False
        actor.log("not caught up")
        return round, state, False

    async def _listen(self, round: int, strangers: int) -> Total | None:
        """The sum over this node's neighbours, and over so many of the next nodes on the roster."""
        actor = self.actor
        await self.neighbourhood.meet()
        roster = ((actor.node + step) % actor.size for step in range(1, actor.size))
        further = itertools.islice(itertools.filterfalse(actor.members.is_dead, roster), strangers)
        partners = sorted({*self.neighbourhood.partners(all_of_them=True), *further})
        offers = await self._exchange(partners, self.offer([], None))
        return await self._add_up(round, {peer: offer[0] for peer, offer in offers.items()})

    async def _exchange(self, partners: list[int], own: Any) -> dict[int, Any]:
        """An offer says only that an update is ready. Gives those that say so."""
        offers = dict.fromkeys(partners, own)
        received = await self.neighbourhood.exchange(offers)
        return {peer: offer for peer, offer in received.items() if offer[2] is not None}

    async def _add_up(self, round: int, weights: dict[int, float]) -> Total | None:
        label, ballot = _label(round, self.actor.node), (self.actor.members.standing,)
        sealed = await self._sum.gather(label, weights, ballot, public=False)
        return sealed and await self._sum.open(sealed)

    def _last_mixed(self) -> Any:
        return self.carried["mixed"] if self.carried else self.learner.result(self.learner.initial())


def _label(round: int, receiver: int) -> str:
    return f"round {round} at {receiver}"

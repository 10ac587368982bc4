"""Gossip with no round barrier: a node mixes with the latest model that it has from each neighbour."""

from typing import Any

from gossip.actor import Actor
from gossip.averaging import Gossip
from gossip.driver import Start
from gossip.learner import Learner, State, Update
from gossip.message import Message
from gossip.neighbourhood import GossipRules
from gossip.scheduler import MILLISECOND

# Neighbours that finish training together should mix this round's models, not the last round's.
GRACE = 20 * MILLISECOND


class AsynchronousGossip(Gossip):
    def __init__(self, actor: Actor, learner: Learner, rules: GossipRules, start: Start) -> None:
        super().__init__(actor, learner, rules, start)
        self._latest: dict[int, tuple[int, Any]] = {}
        actor.on("latest", self._on_latest)
        actor.members.on_change.append(lambda node: self._latest.pop(node, None))

    async def mix(self, round: int, state: State, update: Update | None) -> State:
        actor, latest = self.actor, self._latest
        await self.neighbourhood.meet()
        partners = self.neighbourhood.partners()
        own = self.offer(partners, update)
        for count, peer in enumerate(partners):
            if count == len(partners) // 2:
                await actor.driver.reach(round, "sending")
            if not self.rules.resend:
                actor.transmit(peer, "latest", round, own)
            elif not actor.outbox.unacknowledged(peer, "latest"):  # a slow link skips models, not queues them
                actor.send(peer, "latest", round, own)
        # With no training to pace it, a listener would be through its rounds before any model came.
        grace = GRACE if update else actor.timeouts.failure
        await actor.collect(_Reached(latest, round), partners, actor.now + grace)
        return await self.average(round, state, own, {p: latest[p][1] for p in partners if p in latest})

    def _on_latest(self, message: Message) -> None:
        if message.round > self._latest.get(message.sender, (0,))[0]:
            self._latest[message.sender] = (message.round, message.body)


class _Reached:
    """The peers whose latest model is from `round` or later."""

    def __init__(self, latest: dict[int, tuple[int, Any]], round: int) -> None:
        self._latest = latest
        self._round = round

    def __contains__(self, peer: object) -> bool:
        return isinstance(peer, int) and self._latest.get(peer, (0,))[0] >= self._round

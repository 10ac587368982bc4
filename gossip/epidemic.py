"""Gossip along one-way links that change each round: Epidemic Learning (de Vos et al., 2023).

A node sends its model to the round's successors, and takes the mean of its own and those that came, by
rows. On the one-peer exponential graph that is the half-and-half step of Ying et al. (2021).
"""

from gossip.averaging import Gossip, Offer
from gossip.learner import State, Update


class Epidemic(Gossip):
    async def mix(self, round: int, state: State, update: Update | None) -> State:
        neighbourhood, rows = self.neighbourhood, self.learner.rows
        successors = (await neighbourhood.meet()).during(round).successors(self.actor.node)
        # An empty offer tells a predecessor that this node is waiting, whatever that one's view is.
        model, empty = Offer(rows, 0, update), Offer(rows, 0, None)
        partners = neighbourhood.partners()
        offers = {peer: model if peer in successors else empty for peer in partners}
        received = await neighbourhood.exchange(offers)
        total = rows + sum(their_rows for their_rows, _, theirs in received.values() if theirs is not None)
        return await self.average(round, state, Offer(rows, total, update), received)

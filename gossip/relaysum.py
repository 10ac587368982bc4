"""RelaySum (Vogels et al., 2021): over a spanning tree, every model reaches every node undiluted.

A node sends each tree neighbour its own model, together with all that its other neighbours sent a round
ago. So a model from d hops away arrives d − 1 rounds late, and counts exactly once. Sums travel as a mean
and a count of rows. Only the last round's are relayed, so when deaths change the tree, what the old one
counted twice has left the new one after as many rounds as its diameter.
"""

import numpy as np

from gossip.averaging import Gossip, Offer, accept
from gossip.learner import Array, State, Update

Relayed = dict[int, tuple[int, Array]]
"""By neighbour: the rows on its side of the tree, and their mean model."""


class RelaySum(Gossip):
    async def mix(self, round: int, state: State, update: Update | None) -> State:
        actor, rows = self.actor, self.learner.rows
        parent, children = (await self.neighbourhood.meet()).tree(actor.node)
        partners = self.neighbourhood.partners()
        branches = [peer for peer in partners if peer == parent or peer in children]
        own: Relayed = {actor.node: (rows, update["model"])} if update else {}
        earlier: Relayed = {
            peer: part for peer, part in self.carried.get("relayed", {}).items() if peer in branches
        }
        offers = self._relay(own | earlier, branches)
        received = await self.neighbourhood.exchange(offers)
        relayed: Relayed = {
            peer: (count, theirs["model"])
            for peer, (_, count, theirs) in received.items()
            if count and theirs and "model" in theirs and accept(actor, peer, theirs)
        }
        self.carried = {"relayed": relayed}

        parts = (own | relayed).values()
        total = sum(count for count, _ in parts)
        if not total:
            return state
        models, weights = [{"model": mean} for _, mean in parts], [count / total for count, _ in parts]
        return await self.learner.combine(round, state, models, weights) or state

    def _relay(self, parts: Relayed, branches: list[int]) -> dict[int, Offer]:
        """For each branch, the mean of all parts but its own."""
        rows = self.learner.rows
        if not parts:
            return dict.fromkeys(branches, Offer(rows, 0, None))
        dtype = next(iter(parts.values()))[1].dtype
        # Doubles, since a large branch is taken out of the sum again.
        sums = {peer: np.multiply(mean, count, dtype=np.float64) for peer, (count, mean) in parts.items()}
        whole, total = np.add.reduce(list(sums.values())), sum(count for count, _ in parts.values())
        offers = {}
        for peer in branches:
            count = total - parts.get(peer, (0,))[0]
            mean = {"model": ((whole - sums.get(peer, 0)) / count).astype(dtype)} if count else None
            offers[peer] = Offer(rows, count, mean)
        return offers

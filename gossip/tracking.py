"""Gradient tracking (Di Lorenzo and Scutari, 2016; with local steps, Liu et al., 2023).

A node steps along its tracker z = g + c, and after each exchange cᵢ ← cᵢ + Σⱼ Wᵢⱼ (zⱼ − zᵢ). The method
is right only while the corrections c sum to zero, and one crash or missed message would break that for
good. So c is kept edge by edge. The two ends of an edge hold opposite shares, and both start again from
zero unless both used it last in the same round.
"""

import numpy as np

from gossip.averaging import Gossip
from gossip.learner import Array, State, Update
from topologies.weights import edge_weight


class GradientTracking(Gossip):
    async def mix(self, round: int, state: State, update: Update | None) -> State:
        await self.neighbourhood.meet()
        partners = self.neighbourhood.partners()
        own = self.offer(partners, update)
        before: dict[int, Array] = self.carried.get("shares", {})
        last_used = dict.fromkeys(before, self.carried.get("round", 0))
        offers = {
            peer: own._replace(update=update and update | {"last_used": last_used.get(peer, 0)})
            for peer in partners
        }
        received = await self.neighbourhood.exchange(offers)

        shares, models = {}, {}
        for peer, (rows, total, theirs) in received.items():
            if theirs is None:
                continue
            tracker = theirs.get("tracker")
            if "model" not in theirs or (update and not _is_like(tracker, update["tracker"])):
                self.actor.log("refused", peer=peer, reason="its update lacks a model or a finite tracker")
                continue
            models[peer] = (rows, total, {"model": theirs["model"]})
            if update:
                shares[peer] = edge_weight(rows, own.total, total) * (tracker - update["tracker"])
                if peer in before and theirs.get("last_used") == last_used[peer]:
                    shares[peer] += before[peer]
        self.carried = {"round": round, "shares": shares}
        state = await self.average(round, state, own._replace(update=update and _model_of(update)), models)
        # Marked as this node's own, since one that joins takes a neighbour's state, but not its c.
        return state | {"correction": (self.actor.node, sum(shares.values()) if shares else None)}


def _model_of(update: Update) -> Update:
    return {"model": update["model"]}


def _is_like(theirs: object, own: Array) -> bool:
    return isinstance(theirs, np.ndarray) and theirs.shape == own.shape and bool(np.isfinite(theirs).all())

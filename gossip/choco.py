"""CHOCO-SGD (Koloskova et al., 2019): gossip on compressed differences, with error feedback.

A node and its neighbours keep the same public copy x̂ of its model x. Each round:

    q = Q(x − x̂)    is all that is sent, and what Q drops stays in the next round's difference
    x̂ ← x̂ + q       on the node and its neighbours alike
    x ← x + γ Σⱼ Wᵢⱼ (x̂ⱼ − x̂ᵢ)

A copy is known by the round in which it last changed; that of round 0 is the initial model. A neighbour
that may lack the latest, after a repair, a restart or a missed round, is sent x̂ whole.
"""

from typing import Any

import numpy as np

from gossip.actor import Actor
from gossip.averaging import Gossip
from gossip.compression import PARTS, Compressor, add_packed
from gossip.driver import Start
from gossip.learner import Array, Learner, State, Update
from gossip.neighbourhood import GossipRules

Copy = tuple[int, Array]


class Choco(Gossip):
    def __init__(
        self,
        actor: Actor,
        learner: Learner,
        rules: GossipRules,
        start: Start,
        compressor: Compressor,
        gamma: float,
        buffers: int,
    ) -> None:
        """The last `buffers` entries are gossiped plainly: stale copies could make a variance negative."""
        super().__init__(actor, learner, rules, start)
        self._compressor = compressor
        self._gamma = gamma
        self._parameters = len(learner.initial()["model"]) - buffers
        self._first: Copy = (0, learner.initial()["model"][: self._parameters])

    async def mix(self, round: int, state: State, update: Update | None) -> State:
        await self.neighbourhood.meet()
        partners = self.neighbourhood.partners()
        own = self.offer(partners, update)
        x, buffers = np.split((update or state)["model"], [self._parameters])
        base, public = self.carried.get("public", self._first)
        copies: dict[int, Copy] = self.carried.get("copies", {})
        if base or round == 1:
            q = self._compressor.pack(x - public)
            public = add_packed(public, q)
            in_step = self.carried.get("in_step", ()) if base else partners
        else:
            q, public, in_step = {}, x, ()  # it joined late, and is far from the initial model by now

        others = {key: value for key, value in (update or {}).items() if key != "model"}
        offers = {}
        for peer in partners:
            body = q | {"base": base} if peer in in_step else {"whole": public}
            body |= {"holds": copies.get(peer, self._first)[0], "buffers": buffers}
            offers[peer] = own._replace(update=others | body if update else {"holds": body["holds"]})
        received = await self.neighbourhood.exchange(offers)

        fresh, following, targets = {}, [], {}
        for peer, (rows, total, theirs) in received.items():
            if theirs is None:
                continue
            if peer not in in_step or base in (0, theirs.get("holds")):
                following.append(peer)
            copy = self._advanced(peer, copies.get(peer, self._first), theirs, len(buffers)) if rows else None
            if copy is None:
                continue
            fresh[peer] = (round, copy)
            if peer in following:  # else the peer cannot use this edge, and the mean would shift
                # W applied to these is the paper's step, and a defence or an outer step can work on them.
                target = x + self._gamma * (copy - public) if update else copy
                model = np.concatenate([target, theirs["buffers"]]) if len(buffers) else target
                targets[peer] = (rows, total, _unpacked(theirs) | {"model": model})
        self.carried = {"public": (round, public), "copies": fresh, "in_step": tuple(following)}
        return await self.average(round, state, own, targets)

    def _advanced(self, peer: int, held: Copy, theirs: Update, buffers: int) -> Array | None:
        """The peer's copy after this round, or None if its message builds on one that this node lacks."""
        try:
            if "whole" in theirs:
                copy = theirs["whole"]
            elif theirs["base"] in (0, held[0]):
                copy = add_packed((held if theirs["base"] else self._first)[1], theirs)
            else:
                return None
            if (copy.shape, theirs["buffers"].shape) == ((self._parameters,), (buffers,)):
                return copy
        except ValueError, TypeError, LookupError, AttributeError:
            pass
        self.actor.log("refused", peer=peer, reason="its compressed update does not fit the model")
        return None


def _unpacked(body: Update) -> dict[str, Any]:
    """What the algorithm itself put beside the model."""
    ours = (*PARTS, "whole", "base", "holds", "buffers")
    return {key: value for key, value in body.items() if key not in ours}

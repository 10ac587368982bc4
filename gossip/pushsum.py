"""Stochastic gradient push (Assran et al., 2019), for directed graphs.

A node holds a mass and a model. It gives each successor a share of both, in proportion to that
successor's rows, and its new model is what it then holds, divided by the mass. Each edge carries running
totals (Hadjicostis et al., 2016), so the next message makes up for a lost one. A crash does lose
the mass that the dead node held, and what was on its way there.
"""

from typing import Any, NamedTuple

import numpy as np

from gossip.averaging import Gossip, accept
from gossip.learner import Array, State, Update

# The paper scales a step by rows / mass, which undoes the graph's bias. A step here is a whole epoch,
# and more than twice that overshoots.
MAX_GAIN = 2.0


class Stream(NamedTuple):
    """Names one run of totals along an edge. They start again when either end has forgotten them."""

    first_round: int
    sender_standing: int
    receiver_standing: int


class Totals(NamedTuple):
    """All that has been given along an edge."""

    stream: Stream
    mass: float = 0.0
    weighted_models: Array | float = 0.0

    @classmethod
    def of(cls, plain: Any) -> Totals:
        """Messages and snapshots come back as plain tuples."""
        stream, mass, weighted_models = plain
        return cls(Stream(*stream), mass, weighted_models)


class PushSum(Gossip):
    async def mix(self, round: int, state: State, update: Update | None) -> State:
        actor, own_rows = self.actor, self.learner.rows
        links = (await self.neighbourhood.meet()).during(round)
        rows, members = self.neighbourhood.rows, actor.members
        mass = self.carried.get("mass", float(own_rows))
        sent = {peer: Totals.of(totals) for peer, totals in self.carried.get("sent", ())}
        received = {peer: Totals.of(totals) for peer, totals in self.carried.get("received", ())}

        # Running totals outgrow a float32's precision within a few hundred rounds.
        model = state["model"].astype(np.float64)
        if update is not None:
            gain = min(own_rows / mass, MAX_GAIN) if mass else MAX_GAIN
            model += gain * (update["model"] - model)

        successors = [peer for peer in links.successors(actor.node) if own_rows]
        total = own_rows + sum(rows[peer] for peer in successors)
        partners = self.neighbourhood.partners(all_of_them=True)
        offers: dict[int, Any] = dict.fromkeys(partners, (own_rows, None))
        for peer in successors:
            share = mass * rows[peer] / total
            fresh = Stream(round, members.standing, members.standings[peer])
            before = sent.get(peer)
            if before is None or before.stream._replace(first_round=round) != fresh:
                before = Totals(fresh)
            sent[peer] = Totals(before.stream, before.mass + share, before.weighted_models + share * model)
            offers[peer] = (own_rows, sent[peer])
        mass = mass * own_rows / total if own_rows else 0.0
        held = mass * model

        arrivals = await self.neighbourhood.exchange(offers)
        for peer, totals in {peer: Totals.of(body) for peer, (_, body) in arrivals.items() if body}.items():
            for_this_life = totals.stream.receiver_standing == members.standing
            if for_this_life and accept(actor, peer, {"model": totals.weighted_models}):
                seen = received.get(peer)
                if seen is None or seen.stream != totals.stream:
                    seen = Totals(totals.stream)
                mass += totals.mass - seen.mass
                held = held + (totals.weighted_models - seen.weighted_models)
                received[peer] = totals
        self.carried = {"mass": mass, "sent": tuple(sent.items()), "received": tuple(received.items())}
        return {**state, "model": (held / mass if mass else model).astype(state["model"].dtype)}

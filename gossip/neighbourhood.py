"""A round's exchange with the neighbours of the moment.

There is no link to set up or tear down. Each round a node makes an *offer* to the neighbours that its
own view gives it, and to anyone whose offer for that round has already come. An offer that comes too
late for that is answered with a *pass*. So both ends of an edge use it in exactly the same rounds, even
while their views differ, and a node that is behind or ahead never blocks another for good.
"""

from dataclasses import dataclass
from typing import Any

from gossip.actor import Actor
from gossip.message import Message
from topologies.repair import Links, Overlay

# Only a round deadline lets a sender get further ahead than one round, and then its newest offers count.
EARLY_ROUNDS = 4


@dataclass(frozen=True)
class GossipRules:
    overlay: Overlay
    rounds: int
    deadline: int | None = None
    """How long a node waits for offers once it has made its own. None: for every live neighbour."""
    resend: bool = True


class Neighbourhood:
    def __init__(self, actor: Actor, rules: GossipRules, rows: int, first_round: int) -> None:
        self._actor = actor
        self._rules = rules
        self.rows = {actor.node: rows}
        """The sample count of every peer met so far."""
        self._links: Links | None = None
        self._links_stamp = actor.members.stamp
        self._round = first_round
        self._offered: dict[int, Any] | None = None
        self._inbox: dict[int, Any] = {}
        self._early: dict[int, dict[int, Any]] = {}
        actor.serve("hello", self._on_hello)
        actor.on("offer", self._on_offer)
        actor.on("pass", self._on_pass)
        actor.members.on_change.append(self._on_member_change)
        actor.detector.missed = rules.overlay.base_neighbours(actor.node)
        self.links()

    def links(self) -> Links:
        """The graph as this node believes it to be, repairs included."""
        members = self._actor.members
        if self._links is None or self._links_stamp != members.stamp:
            self._links, self._links_stamp = self._rules.overlay.without(members.dead), members.stamp
            members.watch(self._links.neighbours(self._actor.node))
        return self._links

    async def meet(self, closing: bool = False) -> Links:
        """The same, once every new neighbour has proved to be alive by giving its sample count."""
        actor, reach = self._actor, 1
        while True:
            links = self.links()
            linked = (links if closing else links.during(self._round)).neighbours(actor.node)
            strangers = [peer for peer in linked if peer not in self.rows]
            if not strangers:
                return links
            answers = await actor.ask("hello", strangers, self.rows[actor.node])
            self.rows.update(answers)
            if len(answers) < len(strangers):
                # Repairs walk along the roster. Looking twice as far each time crosses a long run of
                # dead nodes in a few timeouts, not in one for each.
                reach *= 2
                for step in range(-reach, reach + 1):
                    if (peer := (actor.node + step) % actor.size) != actor.node:
                        actor.detector.probe(peer)

    def partners(self, all_of_them: bool = False) -> list[int]:
        """Whom to make an offer in this round. Under a deadline, no more than two models queue on a link."""
        members, outbox = self._actor.members, self._actor.outbox
        assert self._links
        linked = self._links.during(self._round).neighbours(self._actor.node)
        peers = sorted({*linked, *(peer for peer in self._inbox if not members.is_dead(peer))})
        if all_of_them or self._rules.deadline is None:
            return peers
        return [peer for peer in peers if len(outbox.unacknowledged(peer, "offer")) < 2]

    @property
    def newest_round(self) -> int:
        """The latest round that this node or, judging by their offers, a neighbour has reached."""
        return max([self._round, *(round for offers in self._early.values() for round in offers)])

    async def exchange(self, offers: dict[int, Any]) -> dict[int, Any]:
        """Makes this round's offers, and returns those that were made in return, in roster order."""
        actor, round, inbox = self._actor, self._round, self._inbox
        self._offered = offers
        for peer in sorted(inbox.keys() - offers.keys()):
            actor.send(peer, "pass", round)
        halfway = len(offers) // 2
        with actor.request("offer", round) as request:
            for count, (peer, offer) in enumerate(offers.items()):
                if count == halfway:
                    await actor.driver.reach(round, "sending")
                if self._rules.resend:
                    request.send(peer, offer)
                else:
                    actor.transmit(peer, "offer", round, offer)
            deadline = self._rules.deadline
            await actor.collect(inbox, offers, None if deadline is None else actor.now + deadline)
        self.advance(round + 1)
        return {peer: inbox[peer] for peer in offers if inbox.get(peer) is not None}

    def advance(self, round: int) -> None:
        """Moves on to `round`, and declines the offers for any round that this skips."""
        if round <= self._round:
            return
        if self._offered is None:
            for peer in self._inbox:
                self._actor.send(peer, "pass", self._round)
        self._round, self._offered, self._inbox = round, None, {}
        early, self._early = self._early, {}
        for peer, offers in early.items():
            for offer_round, offer in offers.items():
                self._file(peer, offer_round, offer)

    def _on_member_change(self, peer: int) -> None:
        """A new incarnation may offer again in the same round, and both ends must use the same offer."""
        if not self._actor.members.is_dead(peer):
            self._inbox.pop(peer, None)
            self._early.pop(peer, None)

    def _on_hello(self, message: Message) -> int:
        self.rows[message.sender] = message.body
        return self.rows[self._actor.node]

    def _on_offer(self, message: Message) -> None:
        self.rows[message.sender] = message.body[0]
        self._file(message.sender, message.round, message.body)

    def _file(self, peer: int, round: int, offer: Any) -> None:
        if round > self._round:
            offers = self._early.setdefault(peer, {})
            offers[round] = offer
            if len(offers) > EARLY_ROUNDS:
                del offers[min(offers)]
        elif round == self._round and (self._offered is None or peer in self._offered):
            self._inbox.setdefault(peer, offer)
        elif round not in self._actor.outbox.unacknowledged(peer, "offer"):
            # Else the pass could overtake an offer that was lost and is yet to be resent.
            self._actor.send(peer, "pass", round)

    def _on_pass(self, message: Message) -> None:
        if message.round == self._round and self._offered is not None:
            self._inbox.setdefault(message.sender, None)

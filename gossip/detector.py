"""Failure detection: SWIM's probes, with Lifeguard's allowance for a node that lags (Dadgar et al., 2018).

Any message proves life, so only a link that has gone quiet is probed. In parts of the failure timeout:

    0.3 of silence    ping the peer, again and again
    0.5               suspect it, and have other neighbours ping it too
    0.9               declare it dead, which leaves a tenth to get training again
"""

import itertools
from collections.abc import Collection
from typing import TYPE_CHECKING

from gossip.message import Message

if TYPE_CHECKING:
    from gossip.actor import Actor

INDIRECT_PROBES = 3
# A probe costs two messages for each helper, so it accompanies only some of the pings.
PINGS_PER_PROBE = 5


class Detector:
    def __init__(self, actor: Actor, timeout: int) -> None:
        self._actor = actor
        self._quiet = timeout * 3 // 10
        self._probing = timeout * 6 // 10
        self._suspicion = timeout * 4 // 10
        self._after_hangup = timeout // 20
        self._ping_interval = timeout // 50
        self._search_interval = timeout // 10
        self.heard: dict[int, int] = {}
        self.verdicts: dict[int, int] = {}
        """When each peer under probe will be declared dead. Any message from it removes its entry."""
        self.missed: Collection[int] = ()
        """Peers that are still pinged when dead: this is how two sides of a partition meet again."""
        self._suspected: dict[int, int] = {}
        """How often each suspect has been pinged as one."""
        self._due: int | None = None
        self._next_search = 0
        self._searches = 0
        actor.on("ping", lambda message: actor.transmit(message.sender, "pong", body=message.body))
        actor.on("pong", self._on_pong)
        actor.on("probe", lambda message: actor.transmit(message.body, "ping", body=message.sender))
        actor.on("vouch", self._on_vouch)
        self._wake_at(actor.now + self._quiet)

    def heard_lately(self, peer: int) -> bool:
        return peer in self.heard and self._actor.now - self.heard[peer] < self._probing

    def probe(self, peer: int) -> None:
        """Finds out whether a peer is alive, without waiting for its link to go quiet."""
        self._set_verdict(peer, self._probing)

    def hung_up(self, peer: int) -> None:
        """The peer's connection closed or was refused, so it is probably dead already."""
        self._set_verdict(peer, self._after_hangup)

    def forget(self, peer: int) -> None:
        self.verdicts.pop(peer, None)
        self.heard.pop(peer, None)

    def _set_verdict(self, peer: int, delay: int) -> None:
        time = self._actor.now + delay
        if not self._actor.members.is_dead(peer) and time < self.verdicts.get(peer, time + 1):
            self.verdicts[peer] = time
            self._wake_at(self._actor.now)

    def _on_pong(self, message: Message) -> None:
        if message.body is not None:
            self._actor.transmit(message.body, "vouch", body=message.sender)

    def _on_vouch(self, message: Message) -> None:
        if self.verdicts.pop(message.body, None):
            self.heard[message.body] = self._actor.now

    def _wake_at(self, time: int) -> None:
        if self._due is None or time < self._due:
            self._due = time
            self._actor.call_later(time - self._actor.now, self._tick)

    def _tick(self) -> None:
        actor, now = self._actor, self._actor.now
        if self._due is None or now < self._due:
            return  # an earlier wake-up took this one's place
        # Time in which this node was not listening is no evidence against anyone.
        lag, self._due = now - self._due, None
        if lag > self._ping_interval:
            self.verdicts = {peer: time + lag for peer, time in self.verdicts.items()}
        wake = now + self._quiet
        for peer in actor.watched():
            quiet_at = self.heard.get(peer, -self._quiet) + self._quiet
            if quiet_at > now:
                wake = min(wake, quiet_at)
            elif peer != actor.node and not actor.members.is_dead(peer):
                self.verdicts.setdefault(peer, now + self._probing)
        if self.verdicts or self._suspected:
            self._question_suspects()
        if self.verdicts:
            wake = min(now + self._ping_interval, *self.verdicts.values())
        if actor.members.view:
            self._search_for_the_dead()
            wake = min(wake, self._next_search)
        self._wake_at(wake)
        actor.check_for_stalls()

    def _question_suspects(self) -> None:
        actor = self._actor
        self._suspected = {peer: pings for peer, pings in self._suspected.items() if peer in self.verdicts}
        for peer, verdict in sorted(self.verdicts.items()):
            if actor.now >= verdict:
                actor.members.declare_dead(peer)
                continue
            actor.transmit(peer, "ping")
            if verdict - actor.now > self._suspicion:
                continue
            pings = self._suspected[peer] = self._suspected.get(peer, -1) + 1
            if not pings:
                actor.log("suspected", peer=peer)
            if pings % PINGS_PER_PROBE == 0:
                helpers = (other for other in actor.members.neighbours if other not in self.verdicts)
                for helper in itertools.islice(helpers, INDIRECT_PROBES):
                    actor.transmit(helper, "probe", body=peer)

    def _search_for_the_dead(self) -> None:
        actor = self._actor
        if actor.now < self._next_search:
            return
        self._next_search = actor.now + self._search_interval
        self._searches += 1
        # One more node in turn, for when every edge across a partition has a really dead end.
        for peer in (*self.missed, (actor.node + self._searches) % actor.size):
            if actor.members.view[peer] & 1:
                actor.transmit(peer, "ping")

"""Who is alive: SWIM's dissemination (Das, Gupta and Motivala, 2002) over the links in use.

A node's *standing* is twice its incarnation number, plus one once that incarnation is declared dead.
Standings only rise, so two views merge by taking the larger, and a node refutes its own death by moving
to the next even number. Every message names both ends' standings and is dropped unless they are
current: nothing that a dead incarnation sent or was sent ever takes effect afterwards.
"""

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from gossip.message import Message
from gossip.scheduler import MILLISECOND
from gossip.standings import Stamp, Standings

if TYPE_CHECKING:
    from gossip.actor import Actor

# Deaths come in bursts; a short wait lets one message carry them all.
NEWS_DELAY = 5 * MILLISECOND
NEWS_INTERVAL = 100 * MILLISECOND


class _Lookups(dict[int, int]):
    """A view, for asking after one node. Each message asks twice, so answers about the living are kept."""

    __slots__ = ("_view",)

    def __init__(self, view: Standings) -> None:
        self._view = view

    def __missing__(self, node: int) -> int:
        standing = self._view[node]
        return standing if standing & 1 else self.setdefault(node, standing)


class Membership:
    def __init__(self, actor: Actor, incarnation: int, absent: Collection[int]) -> None:
        self._actor = actor
        own = {actor.node: 2 * incarnation} if incarnation else {}
        self.view = Standings.of(dict.fromkeys(absent, 1) | own)
        self.standings = _Lookups(self.view)
        self.standing = self.standings[actor.node]
        self.changed_at: int | None = None
        self.neighbours: Collection[int] = ()
        """The peers that this node watches, and tells what it learns."""
        self.on_change: list[Callable[[int], object]] = []
        """Called with this node, or a peer that it has to do with, that died or took a new incarnation."""
        self._audience: set[int] = set()
        self._news = Standings()
        self._next_news = 0
        actor.on("news", self._on_news)
        actor.on("view", self._on_view)

    def is_dead(self, peer: int) -> bool:
        return self.standings[peer] & 1 == 1

    @property
    def dead(self) -> frozenset[int]:
        return self.view.dead

    @property
    def stamp(self) -> Stamp:
        return self.view.stamp

    def changed_since(self, stamp: Stamp) -> bool:
        return self.stamp != stamp

    def watch(self, neighbours: Collection[int]) -> None:
        if neighbours != self.neighbours:
            self.neighbours = neighbours
            for peer in neighbours:
                if peer not in self._audience and not self.is_dead(peer):
                    self._share_view(peer)

    def reconcile(self, message: Message) -> bool:
        """Learns from a message whose standings differ from this view. True if it is current after all."""
        peer = message.sender
        if message.addressee > self.standing:
            self._refute(message.addressee)
        if message.standing > self.standings[peer]:
            self._actor.log("left" if message.standing & 1 else "rejoined", peer=peer)
            self._learn(peer, message.standing)
        if message.standing & 1:
            return False
        if message.standing == self.standings[peer] and message.addressee == self.standing:
            return True
        self._actor.transmit(peer, "pong")  # its header is the correction
        return False

    def declare_dead(self, peer: int) -> None:
        self._actor.log("dead", peer=peer)
        self._learn(peer, self.standings[peer] | 1)

    def say_goodbye(self) -> None:
        self.standing |= 1
        for peer in sorted(self._audience):
            self._actor.transmit(peer, "goodbye")

    def _share_view(self, peer: int) -> None:
        """Subscribes both ends to each other's news, and merges what they knew before."""
        self._audience.add(peer)
        self._actor.send(peer, "view", body=self.view.pack())

    def _on_view(self, message: Message) -> None:
        if message.sender not in self._audience:
            self._share_view(message.sender)
        self._on_news(message)

    def _on_news(self, message: Message) -> None:
        actor, fresh = self._actor, Standings.unpack(message.body).above(self.view)
        if not fresh:
            return
        # In a large network most news is of strangers, and is only filed and passed on.
        known = {actor.node, *self._audience, *actor.acquaintances()}
        for node in sorted(filter(fresh.__getitem__, known)):
            standing = fresh.pop(node)
            if node == actor.node:
                self._refute(standing)
            elif standing & 1 and actor.detector.heard_lately(node):
                # Hearsay does not beat evidence. After a partition, each side would bury the other's
                # living. The accused either refutes this, or fails to acknowledge it and is found dead.
                actor.send(node, "news", body=Standings.of({node: standing}).pack())
            else:
                self._learn(node, standing)
        if fresh:
            self._publish(fresh)

    def _refute(self, claimed: int) -> None:
        self._actor.log("refuted")
        self._learn(self._actor.node, (claimed | 1) + 1)

    def _learn(self, node: int, standing: int) -> None:
        self._publish(Standings.of({node: standing}))
        was_audience = node in self._audience
        self._audience.discard(node)
        for notify in self.on_change:
            notify(node)
        if node == self._actor.node:
            # Peers drop what they had queued for the old incarnation, and its subscriptions.
            for peer in sorted(self._audience):
                self._share_view(peer)
        elif not standing & 1 and (was_audience or node in self.neighbours):
            self._share_view(node)

    def _publish(self, changes: Standings) -> None:
        self.view.update(changes)
        self.standings.clear()
        self.standing = self.view[self._actor.node]
        self.changed_at = self._actor.now
        if not self._news:
            self._actor.call_later(max(NEWS_DELAY, self._next_news - self._actor.now), self._spread_news)
        self._news.update(changes)

    def _spread_news(self) -> None:
        news, self._news = self._news.pack(), Standings()
        self._next_news = self._actor.now + NEWS_INTERVAL
        for peer in sorted(self._audience):
            self._actor.send(peer, "news", body=news)

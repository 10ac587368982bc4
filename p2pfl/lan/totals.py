"""The sum of the sites' column statistics, with no site's own on show."""

import time
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from gossip.actor import Actor, Timeouts
from gossip.learner import Array
from gossip.message import Message
from gossip.scheduler import SECOND, Scheduler
from gossip.secure.sender import Secrecy
from gossip.secure.summation import SecureSum
from p2pfl.errors import BadInput, RunFailed
from p2pfl.lan.lobby import ASK_EVERY_SECONDS, Lobby
from p2pfl.runtime.process import clock
from p2pfl.runtime.shapes import either

_LABEL = "statistics"


def add_openly(lobby: Lobby, own: Array) -> Array:
    return lobby.gather(_LABEL, own, _like(own), sum)


def add_secretly(lobby: Lobby, own: Array, secrecy: Secrecy) -> Array:
    """Node 0 receives the secure sum and shows it to all."""
    total = None
    if not lobby.accord:
        guest = lobby.guest = _Guest(lobby, secrecy)
        guest.sum.offer([_LABEL], {_LABEL: own})
        lobby.gather("offers", None, None)
        total = guest.collect() if lobby.node == 0 else None
    total = lobby.gather(_LABEL, total, either(None, _like(own)), lambda values: values[0])
    lobby.guest = None
    return total


def _like(own: Array) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, np.ndarray) and value.shape == own.shape


class _Guest:
    """An actor for this one sum, and as much of a driver as it needs."""

    def __init__(self, lobby: Lobby, secrecy: Secrecy) -> None:
        self._lobby = lobby
        self._scheduler = Scheduler(clock())
        # Nobody drops out. Else the sums before and after its restart would differ by one site's term.
        never = round(4 * lobby.wait * SECOND)
        driver: Any = self
        self._actor = Actor(lobby.node, len(lobby.roster), self._scheduler, driver, Timeouts(never, never))
        self._actor.refuse = lambda peer, reason: None
        self.sum = SecureSum(self._actor, secrecy)
        if self._actor.size < (least := self.sum.least(public=True)):
            raise BadInput(
                f"privacy.secure needs at least {least} nodes, but the roster has {len(lobby.roster)}"
            )
        lobby.transport.run = lobby.run ^ 2

    def collect(self) -> Array:
        found: list[Any] = []

        async def add_up() -> None:
            sealed = await self.sum.gather(_LABEL, dict.fromkeys(range(self._actor.size), 1.0))
            whole = sealed and len(sealed.weights) == self._actor.size
            found.append(await self.sum.open(sealed) if sealed and whole else None)

        self._actor.spawn(add_up())
        self.tick()
        deadline = time.monotonic() + self._lobby.wait
        while not found and time.monotonic() < deadline:
            self._lobby.turn(ASK_EVERY_SECONDS)
        if not any(found):
            late = ", ".join(self._lobby.roster[peer].name for peer in sorted(self._actor.outbox.pending))
            raise RunFailed(f"the secure sum of the column statistics failed: {late or 'a node'} fell silent")
        return found[0].sums[_LABEL]

    def tick(self) -> None:
        self._scheduler.now = clock()
        self._scheduler.catch_up()

    def receive(self, message: Message) -> None:
        self._actor.receive(message)

    def transmit(self, peer: int, message: Message) -> None:
        self._lobby.transport.send(peer, message)

    def compute(self, job: Any, done: Callable[[Any], None]) -> None:
        self._actor.call_later(0, lambda: done(job()))

    def disconnect(self, peer: int) -> None:
        """The lobby goes on using the connection."""

    def log(self, event: str, round: int, details: dict[str, Any]) -> None:
        """There is no run folder yet."""

    def fail(self, error: Exception) -> NoReturn:
        raise RunFailed(f"the secure sum of the column statistics failed: {error}") from error

"""One node, as its protocols see it.

A protocol with phases is an `async def` that awaits this class; a reactive one registers handlers.
Everything runs on one thread, between two awaits nothing else happens, and the only sources of time
and input are the scheduler and the driver. That is why a simulation can be replayed from its seed.
"""

import functools
import itertools
import types
from collections.abc import Callable, Collection, Container, Coroutine, Generator, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gossip.detector import Detector
from gossip.driver import Driver
from gossip.membership import Membership
from gossip.message import Message
from gossip.outbox import Outbox
from gossip.scheduler import SECOND, Scheduler

Task = Coroutine[Any, Any, Any]


class Stalled(Exception):
    """A peer is alive, but what was asked of it has not come within the stall limit."""


@dataclass(frozen=True)
class Timeouts:
    failure: int = 10 * SECOND
    stall: int = 3600 * SECOND


@types.coroutine
def _suspend() -> Generator[None, Any, Any]:
    return (yield)


class Request:
    """Messages that are sent again when either end changes incarnation, for as long as this is open.

    The outbox covers a lost message. This covers a peer that acknowledged one and then restarted, or
    that took this node for dead and dropped its answer.
    """

    __slots__ = ("_actor", "bodies", "kind", "round")

    def __init__(self, actor: Actor, kind: str, round: int) -> None:
        self._actor = actor
        self.kind = kind
        self.round = round
        self.bodies: dict[int, Any] = {}

    def send(self, peer: int, body: Any = None) -> None:
        self.bodies[peer] = body
        self._actor.send(peer, self.kind, self.round, body)

    def __enter__(self) -> Self:
        self._actor.requests.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self._actor.requests.remove(self)


class Actor:
    def __init__(
        self,
        node: int,
        size: int,
        scheduler: Scheduler,
        driver: Driver,
        timeouts: Timeouts,
        seed: int = 0,
        incarnation: int = 0,
        absent: Collection[int] = (),
    ) -> None:
        self.node = node
        self.size = size
        self.driver = driver
        self.timeouts = timeouts
        self.seed = seed
        self.round = 0
        self.leading = False
        self.running = True
        self.shunned: set[int] = set()
        """Peers that are never answered, so that each side takes the other for dead."""
        self.requests: list[Request] = []
        self.refuse: Callable[[int, str], object] | None = None
        """Told of a message that no handler could make sense of. Without it, that is a bug and is raised."""
        self._scheduler = scheduler
        self._handlers: dict[str, Callable[[Message], object]] = {"answer": self._on_answer}
        self._tasks: list[Task] = []
        self._current: Task | None = None
        self._waiting: dict[Task, Callable[[], object]] = {}
        self._collecting: dict[Task, tuple[int, Container[int], list[int]]] = {}
        self._answers: dict[int, dict[int, Any]] = {}
        self._questions = itertools.count(1)
        self.outbox = Outbox(self.transmit, self.call_later)
        self.on("ack", self.outbox.on_ack)
        self.on("check", self.outbox.on_check)
        self.on("checked", self.outbox.on_checked)
        self.members = Membership(self, incarnation, absent)
        self.members.on_change.append(self._on_member_change)
        self.detector = Detector(self, timeouts.failure)

    # Time and tasks

    @property
    def now(self) -> int:
        return self._scheduler.now

    @functools.cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng([self.seed, self.node, self.members.standing])

    def call_later(self, delay: int, function: Callable[[], object]) -> None:
        self._scheduler.call_at(self._scheduler.now + delay, self._fire, function)

    def spawn(self, task: Task) -> None:
        self._tasks.append(task)
        self.call_later(0, lambda: self._resume(task))

    async def until(self, ready: Callable[[], object], deadline: int | None = None) -> bool:
        """Waits for a condition, which is tested after every event. False if the deadline came first."""
        if ready():
            return True
        task = self._current
        assert task
        self._waiting[task] = ready
        if deadline is not None:
            self._waiting[task] = lambda: self._scheduler.now >= deadline or ready()
            self.call_later(max(0, deadline - self.now), _nothing)
        await _suspend()
        return bool(ready())

    async def sleep(self, duration: int) -> None:
        await self.until(_nothing, self.now + duration)

    @types.coroutine
    def compute(self, job: Any) -> Generator[None, Any, Any]:
        assert self._current
        self.driver.compute(job, functools.partial(self._computed, self._current))
        return (yield)

    def stop(self) -> None:
        """From here on the node does and sends nothing."""
        self.running = False
        self._waiting.clear()
        for task in self._tasks:
            if task is not self._current:
                task.close()

    def log(self, event: str, **details: Any) -> None:
        self.driver.log(event, self.round, details)

    # Messages

    def on(self, kind: str, handler: Callable[[Message], object]) -> None:
        self._handlers[kind] = handler

    def transmit(self, peer: int, kind: str, round: int = 0, body: Any = None, sequence: int = 0) -> None:
        """Sends once, whatever becomes of it."""
        members = self.members
        fields = (self.node, members.standing, members.standings[peer], sequence, kind, round, body)
        self.driver.transmit(peer, tuple.__new__(Message, fields))  # twice as quick as Message(...)

    def send(self, peer: int, kind: str, round: int = 0, body: Any = None) -> None:
        """Sends until the peer acknowledges it, dies or changes incarnation."""
        if not self.members.standings[peer] & 1:
            self.outbox.send(peer, kind, round, body)

    def request(self, kind: str, round: int = 0) -> Request:
        return Request(self, kind, round)

    async def collect(
        self,
        inbox: Container[int],
        peers: Iterable[int],
        deadline: int | None = None,
        unless: Callable[[], object] | None = None,
    ) -> None:
        """Waits until each peer is in `inbox` or dead, the deadline passes, or `unless` holds."""
        missing, standings = list(peers), self.members.standings

        def ready() -> object:
            while missing and (missing[-1] in inbox or standings[missing[-1]] & 1):
                missing.pop()
            return not missing or (unless and unless())

        task = self._current
        assert task
        self._collecting[task] = (self.now, inbox, missing)
        await self.until(ready, deadline)
        del self._collecting[task]

    def serve(self, kind: str, answer: Callable[[Message], Any]) -> None:
        """Answers every `ask` of this kind."""
        self.on(kind, lambda message: self.send(message.sender, "answer", message.round, answer(message)))

    async def ask(
        self,
        kind: str,
        peers: Collection[int],
        body: Any = None,
        deadline: int | None = None,
        enough: Callable[[dict[int, Any]], object] | None = None,
    ) -> dict[int, Any]:
        """Puts one question to several peers, and returns the answers that came, in order of arrival."""
        return await self.ask_each(kind, dict.fromkeys(peers, body), deadline, enough)

    async def ask_each(
        self,
        kind: str,
        bodies: Mapping[int, Any],
        deadline: int | None = None,
        enough: Callable[[dict[int, Any]], object] | None = None,
    ) -> dict[int, Any]:
        question = next(self._questions)
        answers = self._answers[question] = {}
        with self.request(kind, question) as request:
            for peer, body in bodies.items():
                request.send(peer, body)
            await self.collect(answers, bodies, deadline, enough and functools.partial(enough, answers))
        return self._answers.pop(question)

    # Called by the driver and the detector

    def receive(self, message: Message) -> None:
        sender, standing, addressee, sequence, kind, _, _ = message
        if not self.running or sender in self.shunned:
            return
        members = self.members
        current = standing == members.standings[sender] and addressee == members.standing
        if (current and not standing & 1) or members.reconcile(message):
            self.detector.heard[sender] = self._scheduler.now
            if self.detector.verdicts:
                self.detector.verdicts.pop(sender, None)
            try:
                self._handlers[kind](message)
            except TypeError, ValueError, LookupError, AttributeError:
                if self.refuse is None:
                    raise
                self.refuse(sender, f"a message of kind {kind!r:.40} that makes no sense here")
            if sequence:
                self.transmit(sender, "ack", sequence)
        if self._waiting:
            self._wake()

    def watched(self) -> Iterable[int]:
        """Every peer whose death would matter just now. No wait can outlive its peer."""
        awaited = (missing for _, _, missing in self._collecting.values())
        return itertools.chain(self.members.neighbours, self.outbox.pending, *awaited)

    def acquaintances(self) -> Iterable[int]:
        """Every peer that this node may hold anything about."""
        asked = (request.bodies for request in self.requests)
        return itertools.chain(self.watched(), self.detector.heard, self.detector.verdicts, *asked)

    def check_for_stalls(self) -> None:
        for since, inbox, missing in self._collecting.values():
            if self.now - since > self.timeouts.stall:
                late = sorted(p for p in missing if p not in inbox and not self.members.is_dead(p))
                if late:
                    raise Stalled(
                        f"node {late[0]} is alive, but node {self.node} has waited "
                        f"{self.timeouts.stall / SECOND:g} s for it in round {self.round}"
                    )

    def _on_answer(self, message: Message) -> None:
        if message.round in self._answers:
            self._answers[message.round].setdefault(message.sender, message.body)

    def _on_member_change(self, node: int) -> None:
        self.outbox.forget(node)
        self.detector.forget(node)
        if self.members.is_dead(node):
            self.driver.disconnect(node)
            return
        for request in self.requests:
            for peer in request.bodies if node == self.node else request.bodies.keys() & {node}:
                self.send(peer, request.kind, request.round, request.bodies[peer])

    def _fire(self, function: Callable[[], object]) -> None:
        if self.running:
            function()
            self._wake()

    def _computed(self, task: Task, result: Any) -> None:
        if self.running:
            self._resume(task, result)
            self._wake()

    def _wake(self) -> None:
        while True:
            for task, ready in self._waiting.items():
                if ready():
                    del self._waiting[task]
                    break
            else:
                return
            self._resume(task)

    def _resume(self, task: Task, value: Any = None) -> None:
        self._current = task
        try:
            task.send(value)
        except StopIteration:
            self._tasks.remove(task)
        except Exception as error:
            self.driver.fail(error)
        self._current = None
        if not self.running:
            self._waiting.clear()
            task.close()


def _nothing() -> None:
    pass

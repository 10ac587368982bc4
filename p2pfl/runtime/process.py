"""The real driver: one node in a process of its own, on the real clock."""

import ctypes
import functools
import os
import signal
import socket
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, cast

import numpy as np
import zmq

from gossip.driver import Start
from gossip.message import Message
from gossip.scheduler import MILLISECOND, SECOND, Scheduler
from p2pfl.learning.jobs import Train
from p2pfl.learning.learner import NodeLearner
from p2pfl.runtime import codec, storage
from p2pfl.runtime.checkpoints import Saved
from p2pfl.runtime.line import Line
from p2pfl.runtime.node import Node
from p2pfl.runtime.plan import Plan
from p2pfl.runtime.shapes import Shapes
from p2pfl.runtime.stage import Stage
from p2pfl.runtime.supervisor import Birth, Supervisor
from p2pfl.runtime.transport import Transport

GOODBYE_LINGER_MS = 500
LARGE_MODEL_BYTES = 2**24


def clock() -> int:
    return time.monotonic_ns() // 1000


class ProcessNode(Node):
    def __init__(
        self,
        plan: Plan,
        birth: Birth,
        stage: Stage,
        transport: Transport,
        supervisor: Any,
        folder: Path,
        epoch: int,
    ) -> None:
        """`birth.saved` is a snapshot, or the name of one in `folder`. Time counts from `clock()` = epoch."""
        self.transport = transport
        self.folder = folder
        self._epoch = epoch
        self._losses = np.random.default_rng([plan.experiment.seed, birth.node, birth.incarnation])
        self._refusals: Counter[int | None] = Counter()
        # Training runs off the socket thread, so that a node answers pings however long it trains.
        self._worker = ThreadPoolExecutor(1)
        self._working: int | None = None
        self._results: deque[tuple[Callable[[Any], None], Future[Any]]] = deque()
        self._wake_reader, self._wake_writer = socket.socketpair()
        transport.poller.register(self._wake_reader.fileno(), zmq.POLLIN)
        transport.make_room(plan.model_bytes)
        self._ballot = folder / f"node-{birth.node}.ballot"
        stored = storage.read(self._ballot) if self._ballot.exists() else None
        saved = storage.read(folder / Path(birth.saved).name) if isinstance(birth.saved, str) else birth.saved
        start = Start(birth.round, saved, stored, birth.joining)
        super().__init__(plan, birth, start, Scheduler(self._now()), cast(Supervisor, supervisor), stage)
        self.actor.refuse = lambda peer, reason: self.refuse(peer, codec.Malformed(reason))
        shared = self.learner.initial()["model"] if isinstance(self.learner, NodeLearner) else None
        self._shapes = Shapes(self.actor, shared, plan.experiment)

    def turn(self) -> None:
        """Waits for something to happen, and deals with it."""
        scheduler = self._scheduler
        assert scheduler.next_time is not None
        ready = dict(
            self.transport.poller.poll(max(0, -((self._now() - scheduler.next_time) // MILLISECOND)))
        )
        scheduler.now = self._now()
        self.attend(ready)
        # Messages first: what waited while this process was busy is proof of life, not silence.
        self.transport.dispatch(ready, self)
        if self._wake_reader.fileno() in ready:
            for _ in self._wake_reader.recv(64):
                done, future = self._results.popleft()
                done(future.result())
        scheduler.catch_up()

    def attend(self, ready: dict[Any, int]) -> None:
        """For whatever else was registered with the poller."""

    def abandon_work(self) -> None:
        """Ends the job that is under way at its next line of Python. It might else take an hour."""
        self._worker.shutdown(wait=False, cancel_futures=True)
        if thread := self._working:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(SystemExit))
        self._worker.shutdown()

    def patiently(self, write: Callable[..., object], *arguments: Any) -> None:
        """Blocks the protocols while a large model is written, without being taken for dead."""
        if self.plan.model_bytes < LARGE_MODEL_BYTES:
            write(*arguments)
            return
        with ThreadPoolExecutor(1) as writer:
            writing = writer.submit(write, *arguments)
            while wait([writing], self.actor.timeouts.failure / SECOND / 10).not_done:
                self.show_life()
        writing.result()

    def show_life(self) -> None:
        for peer in {*self.actor.detector.heard, *self.actor.watched()} - {self.id}:
            self.actor.transmit(peer, "pong")

    # The driver

    def transmit(self, peer: int, message: Message) -> None:
        conditions = self.stage.conditions
        if conditions.separates(self.id, peer) or self._losses.random() < conditions.loss(self.id, peer):
            self.bytes_sent += codec.size(message.kind, message.body)
        else:
            self.bytes_sent += self.transport.send(peer, message)

    def disconnect(self, peer: int) -> None:
        self.transport.disconnect(peer)

    def compute(self, job: Any, done: Callable[[Any], None]) -> None:
        slowdown = (
            self.plan.schedule.conditions(job.round).slowdown(self.id) if isinstance(job, Train) else 1.0
        )

        def work() -> Any:
            began, self._working = time.monotonic(), threading.get_ident()
            try:
                (result,) = self.plan.engine.stream([job])
            finally:
                self._working = None
            if slowdown > 1:
                time.sleep((slowdown - 1) * (time.monotonic() - began))
            return result

        def hand_back(future: Future[Any]) -> None:
            self._results.append((done, future))
            self._wake_writer.send(b".")

        self._worker.submit(work).add_done_callback(hand_back)

    def store(self, data: dict[str, Any]) -> None:
        self.patiently(storage.write, self._ballot, data)

    def save(self, round: int, snapshot: dict[str, Any]) -> Saved:
        name = f"node-{self.id}.round-{round:07}.state"
        self.write_state(self.folder / name, snapshot)
        return name

    def write_state(self, path: Path, snapshot: dict[str, Any]) -> None:
        self.patiently(storage.write, path, snapshot)

    async def drain(self) -> None:
        await self.actor.until(lambda: not self.actor.outbox.pending, self.actor.now + SECOND // 4)

    def halt(self, graceful: bool) -> None:
        if graceful:
            self.transport.close(GOODBYE_LINGER_MS)
        os.kill(os.getpid(), signal.SIGKILL)

    # The transport's listener

    def receive(self, message: Message) -> None:
        if not self._shapes.allow(message):
            self.refuse(message.sender, codec.Malformed(f"a misshapen message of kind {message.kind!r}"))
        elif not self.stage.conditions.separates(self.id, message.sender):
            self.actor.receive(message)

    def hung_up(self, peer: int) -> None:
        self.actor.detector.hung_up(peer)

    def refuse(self, peer: int | None, error: codec.Malformed) -> None:
        """A flood must not fill the disk, so after the first few only every doubling is logged."""
        count = self._refusals[peer] = self._refusals[peer] + 1
        if count <= 16 or count.bit_count() == 1:
            self.actor.log("refused", peer=peer, reason=str(error), so_far=count)

    def status(self) -> dict[str, Any]:
        actor = self.actor
        return {"state": "training", "round": actor.round, "leads": actor.leading, "sent": self.bytes_sent}

    def _now(self) -> int:
        return clock() - self._epoch


class LaunchedNode(ProcessNode):
    """Reports to a launcher's supervisor, and runs until the launcher hangs up."""

    def __init__(
        self, plan: Plan, birth: Birth, transport: Transport, line: Line, folder: Path, far: bool = False
    ) -> None:
        """A node that is `far` shares no disk with the launcher, so its snapshots go down the line."""
        self._line = line
        self._far = far
        self._line_is_busy = False
        self._backlog: deque[Callable[[], None]] = deque()
        if far:
            plan.protection.ledger.adopt(birth.node, birth.account)
            plan.protection.ledger.forward = lambda entry: self._report(("noted", entry))
        line.send(("alive",))
        while not (news := line.receive()):  # the first news is the signal to begin
            pass
        round, slowest, exits, now = news[-1]
        stage = Stage(plan, round)
        stage.advance(round, slowest)
        stage.aggregator_exits = exits
        super().__init__(plan, birth, stage, transport, _Remote(self._report), folder, clock() - now)

    def serve(self) -> None:
        """A finished node still answers the peers that are not."""
        self.transport.poller.register(self._line.fileno(), zmq.POLLIN)
        self._beat()
        while True:
            self.turn()

    def attend(self, ready: dict[Any, int]) -> None:
        if self._line.fileno() in ready:
            for round, slowest, spent, _ in self._line.receive():
                self.stage.aggregator_exits = spent
                self.stage.advance(round, slowest)

    def save(self, round: int, snapshot: dict[str, Any]) -> Saved:
        return snapshot if self._far else super().save(round, snapshot)

    def write_state(self, path: Path, snapshot: dict[str, Any]) -> None:
        self._backlog.append(functools.partial(super().write_state, path, snapshot))

    def show_life(self) -> None:
        super().show_life()
        if not self._line_is_busy:
            self._line.send(("alive",))

    def _report(self, call: tuple[Any, ...]) -> None:
        """A round's state and report wait until the next round trains, so that no core waits for the disk."""
        self._backlog.append(functools.partial(self._send, call))
        if call[0] == "completed":
            self.actor.call_later(0, self._catch_up)
        else:
            self._catch_up()

    def _catch_up(self) -> None:
        while self._backlog:
            self._backlog.popleft()()

    def _send(self, call: tuple[Any, ...]) -> None:
        self._line_is_busy = True
        self.patiently(self._line.send, call)
        self._line_is_busy = False

    def _beat(self) -> None:
        self._line.send(("alive",))
        self.actor.call_later(self.plan.timeouts.failure // 10, self._beat)


class _Remote:
    """Passes calls on to the supervisor in the launcher."""

    def __init__(self, send: Callable[[tuple[Any, ...]], None]) -> None:
        self._send = send

    def __getattr__(self, method: str) -> Callable[..., None]:
        return lambda *arguments: self._send((method, *arguments))

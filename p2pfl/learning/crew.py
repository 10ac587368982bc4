"""This process and its workers, getting through a queue of pieces of work.

This process takes a piece only when the result that its caller wants is not there yet. So the workers compute
while the caller deals with earlier results, and a core that is slow gets fewer pieces.
"""

import contextlib
import selectors
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from gossip.learner import Array
from p2pfl.errors import RunFailed
from p2pfl.learning.arena import Arena
from p2pfl.learning.jobs import Job, Mix, Train
from p2pfl.learning.runner import Runner
from p2pfl.learning.workers import Worker, WorkerDied

_PIECES_AHEAD = 3
"""A worker gets more only when this process looks, so it needs some in hand."""


@dataclass
class Order:
    """One call's jobs."""

    method: str
    """Of `Runner`."""
    destination: Callable[[Any], Any]
    """Called for a job only when it begins, so that it can reuse the memory that earlier results freed."""
    done: dict[int, tuple[Any, Any]] = field(default_factory=dict)

    def pieces(
        self, jobs: Sequence[Job], costs: Sequence[float], cuts: Iterable[Sequence[int]]
    ) -> list[Piece]:
        return [Piece(self, cut, [jobs[i] for i in cut], sum([costs[i] for i in cut])) for cut in cuts]


@dataclass
class Piece:
    order: Order
    places: Sequence[int]
    """Of its jobs in the order."""
    jobs: list[Any]
    cost: float
    destinations: list[Any] = field(default_factory=list)
    copies: list[Array] = field(default_factory=list)
    """Of vectors that were not in the arena. They must outlive the worker's use of them."""

    def begin(self) -> tuple[str, list[Any], list[Any]]:
        self.destinations = [self.order.destination(job) for job in self.jobs]
        return self.order.method, self.jobs, self.destinations

    def end(self, answers: list[Any]) -> None:
        self.order.done.update(zip(self.places, zip(self.destinations, answers, strict=True), strict=True))


class Crew:
    def __init__(self, runner: Runner) -> None:
        self.arena: Arena | None = None
        self._runner = runner
        self._backlogs: dict[Worker, deque[Piece]] = {}
        self._waiting: deque[Piece] = deque()
        self._cost_waiting = 0.0
        self._selector = selectors.PollSelector()

    @property
    def size(self) -> int:
        return len(self._backlogs) + 1

    def hire(self, count: int, like: Array, beside_gpu: bool) -> None:
        # Where the system grants no more address space or processes, fewer workers give the same result.
        with contextlib.suppress(OSError):
            arena = self.arena = Arena(len(like), like.dtype)
            for _ in range(count):
                worker = Worker(lambda request: self._do(*arena.unpack(request)))
                self._backlogs[worker] = deque()
                self._selector.register(worker, selectors.EVENT_READ, worker)
        if beside_gpu and (first := next(iter(self._backlogs), None)):
            first.send(arena.pack(("differentiates",))[0])
            if not first.receive():
                self.dismiss()

    def dismiss(self) -> None:
        self._selector.close()
        for worker in self._backlogs:
            worker.close()
        self._backlogs.clear()
        self._waiting.clear()
        if self.arena is not None:
            self.arena.close()
            self.arena = None

    def start(self, pieces: list[Piece], alone: bool) -> Iterator[tuple[Any, Any]]:
        """Each job's destination and the runner's answer, in order. `alone` keeps them from the workers."""
        if not alone:
            self._waiting += pieces
            self._cost_waiting += sum(piece.cost for piece in pieces)
        count = sum(len(piece.jobs) for piece in pieces)
        return self._in_order(pieces[0].order.done, count, deque(pieces if alone else ()))

    def _in_order(self, done: dict[int, Any], count: int, own: deque[Piece]) -> Iterator[Any]:
        for place in range(count):
            try:
                while place not in done:
                    piece = own.popleft() if own else self._share_out()
                    if piece:
                        piece.end(self._do(*piece.begin()))
            except BaseException:
                # Workers may still be writing to vectors that are about to be freed.
                self.dismiss()
                raise
            yield done.pop(place)

    def _share_out(self) -> Piece | None:
        """Takes in the workers' answers and gives them more. If none had answered, keeps a piece for here."""
        piece = None if self._hear(0 if self._waiting else None) else self._take()
        self._hand_out()
        return piece

    def _do(self, method: str, *arguments: Any) -> Any:
        return getattr(self._runner, method)(*arguments)

    def _hand_out(self) -> None:
        for ahead in range(_PIECES_AHEAD):
            for worker, backlog in self._backlogs.items():
                if not self._waiting or len(backlog) != ahead:
                    continue
                # In advance only while as much is left for each of the others.
                if not backlog or self.size * sum(piece.cost for piece in backlog) <= self._cost_waiting:
                    assert self.arena is not None
                    backlog.append(piece := self._take())
                    request, piece.copies = self.arena.pack(piece.begin())
                    worker.send(request)

    def _take(self) -> Piece:
        self._cost_waiting -= self._waiting[0].cost
        return self._waiting.popleft()

    def _hear(self, patience: float | None) -> bool:
        busy = any(self._backlogs.values())
        ready = [key.data for key, _ in self._selector.select(patience)] if busy else []
        for worker in ready:
            backlog = self._backlogs[worker]
            try:
                answers = worker.receive()
            except WorkerDied as death:
                doing = _doing(backlog[0].jobs) if backlog else "waiting for work"
                raise RunFailed(f"the worker process {doing} {death}") from None
            backlog.popleft().end(answers)
        return bool(ready)


def _doing(jobs: Sequence[Job]) -> str:
    job = jobs[0]
    if not isinstance(job, Train):
        return "averaging models" if isinstance(job, Mix) else "evaluating models"
    return f"training node {job.node}{f' and {len(jobs) - 1} more' * (len(jobs) > 1)} in round {job.round}"

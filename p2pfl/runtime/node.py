"""One incarnation of a node, as both drivers run it: its protocol, its reports and its scheduled faults."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NoReturn

from gossip.actor import Actor, Stalled
from gossip.closing import Mean
from gossip.driver import Start
from gossip.message import Message
from gossip.raft import NoQuorum
from gossip.scheduler import Scheduler
from p2pfl import usercode
from p2pfl.errors import BadInput, RunFailed
from p2pfl.faults import Exit
from p2pfl.runtime.checkpoints import Saved
from p2pfl.runtime.plan import Plan
from p2pfl.runtime.stage import Stage
from p2pfl.runtime.supervisor import Birth, Supervisor


class Node(ABC):
    """Implements `gossip.driver.Driver`, but for the parts that touch the world."""

    def __init__(
        self,
        plan: Plan,
        birth: Birth,
        start: Start,
        scheduler: Scheduler,
        supervisor: Supervisor,
        stage: Stage,
    ) -> None:
        self.plan = plan
        self.id = birth.node
        self.bytes_sent = birth.bytes_sent
        self.stage = stage
        self._exit = birth.exit
        self._next_round = birth.round
        self._scheduler = scheduler
        self._supervisor = supervisor
        seed = plan.experiment.seed
        self.actor = Actor(
            self.id, plan.size, scheduler, self, plan.timeouts, seed, birth.incarnation, birth.absent
        )
        self.learner = plan.learner(self.id, self.actor.compute)
        self.protocol = plan.protocol(self.actor, self.learner, start, birth.absent)
        self.actor.spawn(self._live())

    @abstractmethod
    def transmit(self, peer: int, message: Message) -> None: ...

    @abstractmethod
    def disconnect(self, peer: int) -> None: ...

    @abstractmethod
    def compute(self, job: Any, done: Callable[[Any], None]) -> None: ...

    @abstractmethod
    def store(self, data: dict[str, Any]) -> None: ...

    @abstractmethod
    def save(self, round: int, snapshot: dict[str, Any]) -> Saved: ...

    @abstractmethod
    async def drain(self) -> None:
        """Waits until what this node has sent is on the wire, where a crash no longer takes it back."""

    @abstractmethod
    def halt(self, graceful: bool) -> None: ...

    def log(self, event: str, round: int, details: dict[str, Any]) -> None:
        self._supervisor.event(self._scheduler.now, self.id, round, event, details)

    def fail(self, error: Exception) -> NoReturn:
        raise failure(error, self.id) from error

    def completed(self, round: int, metrics: dict[str, float], snapshot: dict[str, Any]) -> None:
        self._next_round = round + 1
        saved, metrics = self.save(round, snapshot), self.plan.protection.public(metrics)
        self._supervisor.completed(self._scheduler.now, self.id, round, self.bytes_sent, metrics, saved)

    async def reach(self, round: int, phase: str) -> None:
        if not self.plan.experiment.faults:
            return
        opening = phase in ("start", "calling")
        if opening and round > self._next_round and not self.plan.aggregated:
            # Else those who hold this round for the slowest node would wait for it, and it for them.
            self._next_round = round
            self._supervisor.skipped(self.id, round - 1)
        if opening and round > self.stage.round:
            self._supervisor.reached(self._scheduler.now, round)
            self.stage.advance(round)
        if self._exit and _strikes(self._exit, round, phase):
            await self._leave(self._exit, False)
        if self.actor.leading and (exit := self.stage.aggregator_exit) and _strikes(exit, round, phase):
            await self._leave(exit, True)
        if opening and round > 1:
            await self._await_returns(round)

    async def _live(self) -> None:
        try:
            await self.protocol.run(self._deliver)
        except NoQuorum:
            self._supervisor.stranded(self._scheduler.now, self.id, self.actor.round, self.bytes_sent)
            self.halt(False)

    async def _deliver(self, result: Mean | None) -> None:
        if result is None:
            self._supervisor.reopened(self.id)
        else:
            metrics = self.plan.protection.public(await self.learner.conclude(result.model))
            self._supervisor.finished(self.id, self.bytes_sent, result, metrics, self.learner.personal)

    async def _leave(self, exit: Exit, as_aggregator: bool) -> None:
        actor = self.actor
        if exit.graceful:
            await actor.until(lambda: not actor.outbox.pending, actor.now + actor.timeouts.failure)
            actor.members.say_goodbye()
        else:
            await self.drain()
        self._supervisor.exited(actor.now, self.id, self.bytes_sent, exit, as_aggregator)
        self.halt(exit.graceful)
        await actor.until(lambda: False)

    async def _await_returns(self, round: int) -> None:
        """Holds the round for peers that the schedule brings back in it.

        Real rounds can be shorter than a process's start, so the run could else be over before they are.
        """
        actor, schedule = self.actor, self.plan.schedule

        def cut_off(peer: int, round: int) -> bool:
            return peer in schedule.down(round) or schedule.conditions(round).separates(self.id, peer)

        def is_due(peer: int) -> bool:
            # One that restarts at once is found dead only in the course of that round.
            was_away = cut_off(peer, round - 1) or schedule.just_restarted(peer, round)
            return was_away and not cut_off(peer, round)

        if due := [peer for peer in actor.detector.missed if actor.members.is_dead(peer) and is_due(peer)]:
            # The partition holds until the slowest node is through it. Nothing announces its end.
            while (
                (self.stage.slowest or round) < round and not self.plan.aggregated and self._held_apart(due)
            ):
                await actor.sleep(actor.timeouts.failure // 100)
            await actor.until(
                lambda: not any(map(actor.members.is_dead, due)), actor.now + actor.timeouts.failure
            )

    def _held_apart(self, peers: list[int]) -> bool:
        return any(self.stage.conditions.separates(self.id, peer) for peer in peers)


def _strikes(exit: Exit, round: int, phase: str) -> bool:
    """A node that never comes to the fault's phase, since it sat the round out, goes when the next starts."""
    return (round, phase) == (exit.round, exit.phase) or (round > exit.round and phase == "start")


def failure(error: Exception, node: int | None) -> Exception:
    """What to tell the user about an exception that ended a node's protocol."""
    if isinstance(error, BadInput | RunFailed):
        return error
    if isinstance(error, Stalled):
        return RunFailed(f"{error}; if it is only slow, raise protocol.stall_limit or set protocol.deadline")
    return RunFailed(f"{'the run' if node is None else f'node {node}'} failed: {usercode.describe(error)}")

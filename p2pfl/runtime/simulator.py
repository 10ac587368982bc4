"""The simulating driver: every node in this process, in virtual time."""

from collections.abc import Callable
from typing import Any

from gossip.actor import Actor
from gossip.driver import Start
from gossip.message import URGENT, Message
from gossip.scheduler import MILLISECOND, Scheduler
from p2pfl.learning.jobs import Train
from p2pfl.runtime import codec
from p2pfl.runtime.checkpoints import Saved
from p2pfl.runtime.journal import Journal
from p2pfl.runtime.network import NetworkModel
from p2pfl.runtime.node import Node, failure
from p2pfl.runtime.plan import Plan
from p2pfl.runtime.supervisor import Birth, Supervisor

# Mixing and evaluating take a moment too, so that nodes a message apart still share a batch.
SHORT_JOB = 2 * MILLISECOND


class Simulation:
    def __init__(self, plan: Plan, journal: Journal) -> None:
        self.plan = plan
        self.scheduler = Scheduler(journal.time)
        self.network = NetworkModel(plan.experiment.network, plan.graph, plan.experiment.seed)
        self.supervisor = Supervisor(plan, journal, self._start_node)
        self.nodes: dict[int, SimulatedNode] = {}
        self.disks: dict[int, dict[str, Any]] = {}
        self._pending: dict[type, list[_Work]] = {}
        self._bare_sizes: dict[str, int] = {}
        self._last_sized: tuple[Any, str, int] = (None, "", 0)

    def run(self) -> Supervisor:
        try:
            self.supervisor.begin()
            while self.supervisor.running:
                self.scheduler.step()
        except Exception as error:
            raise failure(error, None) from error
        finally:
            for node in self.nodes.values():
                node.actor.stop()
        return self.supervisor

    def carry(self, sender: SimulatedNode, peer: int, message: Message) -> None:
        _, _, _, _, kind, _, body = message
        if body is None:
            size = self._bare_sizes.get(kind) or self._bare_sizes.setdefault(kind, codec.size(kind, None))
        elif body is self._last_sized[0] and kind == self._last_sized[1]:
            size = self._last_sized[2]
        else:
            size = codec.size(kind, body)
            self._last_sized = (body, kind, size)
        sender.bytes_sent += size
        conditions = sender.stage.conditions
        if not conditions.calm and (
            conditions.separates(sender.id, peer) or self.network.lost(conditions.loss(sender.id, peer))
        ):
            return
        time = self.network.arrival(self.scheduler.now, sender.id, peer, size, kind not in URGENT)
        if time is not None and peer in self.nodes:
            self.scheduler.call_at(time, self.nodes[peer].actor.receive, message)

    def submit(self, actor: Actor, job: Any, done: Callable[[Any], None]) -> None:
        duration = SHORT_JOB
        if type(job) is Train:
            duration = self.network.training_time(job.node, job.visits(self.plan.rows[job.node]))
            duration = round(duration * self.plan.schedule.conditions(job.round).slowdown(job.node))
        work = _Work(actor, job, done)
        self._pending.setdefault(type(job), []).append(work)
        self.scheduler.call_at(self.scheduler.now + duration, self._deliver, work)

    def _deliver(self, work: _Work) -> None:
        """When the first job of a kind falls due, all that are waiting run together."""
        while work.actor.running and work.job is not None:
            if work.batch is None:
                waiting = [each for each in self._pending.pop(type(work.job)) if each.actor.running]
                batch = zip(waiting, self.plan.engine.stream([each.job for each in waiting]), strict=True)
                for each in waiting:
                    each.batch = batch
            each, result = next(work.batch)
            each.job, each.batch, each.result = None, None, result
        result, work.result = work.result, None
        work.done(result)

    def _start_node(self, birth: Birth) -> None:
        assert not isinstance(birth.saved, str)
        start = Start(birth.round, birth.saved, self.disks.get(birth.node), birth.joining)
        self.nodes[birth.node] = SimulatedNode(self, birth, start)


class _Work:
    __slots__ = ("actor", "batch", "done", "job", "result")

    def __init__(self, actor: Actor, job: Any, done: Callable[[Any], None]) -> None:
        self.actor = actor
        self.job = job
        self.done = done
        self.batch: Any = None
        self.result = None


class SimulatedNode(Node):
    def __init__(self, simulation: Simulation, birth: Birth, start: Start) -> None:
        self._simulation = simulation
        supervisor = simulation.supervisor
        super().__init__(simulation.plan, birth, start, simulation.scheduler, supervisor, supervisor.stage)

    def transmit(self, peer: int, message: Message) -> None:
        self._simulation.carry(self, peer, message)

    def disconnect(self, peer: int) -> None:
        """Nothing is queued here."""

    def compute(self, job: Any, done: Callable[[Any], None]) -> None:
        self._simulation.submit(self.actor, job, done)

    def store(self, data: dict[str, Any]) -> None:
        self._simulation.disks[self.id] = data

    def save(self, round: int, snapshot: dict[str, Any]) -> Saved:
        return snapshot

    async def drain(self) -> None:
        """A message is on the wire as soon as it is sent."""

    def halt(self, graceful: bool) -> None:
        self.actor.stop()

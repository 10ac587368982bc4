"""An experiment made concrete, as the drivers see it: the graph, the faults, and what each node runs."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import networkx as nx

from gossip.actor import Actor, Timeouts
from gossip.aggregator import Aggregator, AggregatorRules
from gossip.averaging import Gossip
from gossip.closing import Deliver
from gossip.driver import Start
from gossip.neighbourhood import GossipRules
from gossip.raft import ElectionRules
from gossip.scheduler import SECOND
from gossip.secure.aggregator import SecureAggregator
from gossip.secure.averaging import SecureGossip
from p2pfl.config.experiment import Experiment
from p2pfl.faults import compile_schedule
from p2pfl.privacy.protection import Protection
from p2pfl.report.table import Row
from topologies.repair import Overlay

if TYPE_CHECKING:
    from p2pfl.runtime.supervisor import Ending


class Engine(Protocol):
    """Does the jobs that nodes pass to `Actor.compute`."""

    @property
    def trainer(self) -> str: ...

    def stream(self, jobs: Sequence[Any]) -> Iterable[Any]:
        """The results of jobs of one kind, in order."""


class PlainEngine:
    """For models whose jobs are functions of no arguments."""

    trainer = "numpy"

    def stream(self, jobs: Sequence[Callable[[], Any]]) -> list[Any]:
        return [job() for job in jobs]


class NodeProtocol(Protocol):
    async def run(self, deliver: Deliver) -> None: ...


class Plan(ABC):
    engine: Engine = PlainEngine()
    gossip: Callable[..., Gossip] = Gossip
    """The variant that nodes run, unless they aggregate or mask."""

    def __init__(self, experiment: Experiment, graph: nx.Graph, rows: list[int]) -> None:
        protocol, rounds, seed = experiment.protocol, experiment.rounds, experiment.seed
        self.experiment = experiment
        self.aggregated = protocol.name == "aggregator"
        self.schedule = compile_schedule(
            experiment.faults if protocol.name != "pooled" else [], graph, rounds, seed
        )
        self.timeouts = Timeouts(
            _microseconds(protocol.failure_timeout),
            # Without a barrier, the first node to finish may wait through all of the last one's rounds.
            _microseconds(protocol.stall_limit * (rounds if protocol.name == "async" else 1)),
        )
        self.wire(graph, rows)
        self.sample = max(1, round(protocol.fraction * len(rows))) if protocol.fraction else protocol.sample
        carriers = self.size - len(self.overlay.listeners)
        self.cohort = min(self.sample, carriers) if self.aggregated and self.sample else carriers
        """How many nodes train in a round, if none is down."""
        self.protection = Protection(experiment, self.size)
        self.protection.check(self.overlay, self.cohort)

    def wire(self, graph: nx.Graph, rows: list[int]) -> None:
        """`p2pfl node` calls this again, with seats for the nodes that may be added to the roster."""
        protocol, rounds = self.experiment.protocol, self.experiment.rounds
        self.graph = graph
        self.size = len(graph)
        self.rows = rows
        listeners = frozenset(
            node for node, rows in enumerate(self.rows) if not rows and protocol.name != "alone"
        )
        self.overlay = Overlay(graph, listeners, protocol.repair and protocol.name != "alone")
        deadline = protocol.deadline or (None if protocol.resend else protocol.failure_timeout)
        self._deadline = None if deadline is None else _microseconds(deadline)
        self._gossip_rules = GossipRules(self.overlay, rounds, self._deadline, protocol.resend)

    def protocol(self, actor: Actor, learner: Any, start: Start, absent: tuple[int, ...]) -> NodeProtocol:
        settings = self.experiment.protocol
        secrecy = self.protection.secrecy(actor.node) if self.experiment.privacy.secure else None
        if not self.aggregated:
            if secrecy:
                return SecureGossip(actor, learner, self._gossip_rules, start, secrecy)
            return self.gossip(actor, learner, self._gossip_rules, start)
        election = ElectionRules(settings.preferred, _microseconds(settings.quorum_wait), settings.minority)
        rules = AggregatorRules(
            self.experiment.rounds, self.sample, self._deadline, settings.weighted, absent, election
        )
        if secrecy:
            return SecureAggregator(actor, learner, rules, start, secrecy)
        return Aggregator(actor, learner, rules, start)

    @abstractmethod
    def learner(self, node: int, compute: Callable[[Any], Awaitable[Any]]) -> Any:
        """What `protocol` is given. A node itself uses only its `conclude` and `personal`."""

    @property
    @abstractmethod
    def fingerprint(self) -> int:
        """Changes with whatever a resumed run must share with the first, and settings alone do not fix."""

    @property
    @abstractmethod
    def model_bytes(self) -> int:
        """Bounds the frames that a real node accepts."""

    @abstractmethod
    def conclude(self, folder: Path, endings: dict[int, Ending], last: Row) -> tuple[Any, Row]:
        """Saves the final model, and returns it with the figures of summary.json."""

    @abstractmethod
    def restore(self, folder: Path) -> Any:
        """The model that `conclude` saved."""

    def prepare(self) -> None:  # noqa: B027
        """Does once what every node's process would else do after the fork."""

    def resume(self) -> None:  # noqa: B027
        """Called before a stopped run goes on."""

    def evaluate_without(self, down: Container[int]) -> None:  # noqa: B027
        """Told in each round which nodes the schedule has down."""


@contextlib.contextmanager
def planned(experiment: Experiment, workers: int | None = 1) -> Iterator[Plan]:
    if experiment.protocol.name == "vertical":
        from p2pfl.vertical.plan import vertical_plan

        yield vertical_plan(experiment)
    elif experiment.model.name in ("kmeans", "mocha"):
        from p2pfl.horizontal.plan import HorizontalPlan

        yield HorizontalPlan(experiment)
    else:
        from p2pfl.runtime.neural import neural_plan

        with neural_plan(experiment, workers) as plan:
            yield plan


def _microseconds(seconds: float) -> int:
    return round(seconds * SECOND)

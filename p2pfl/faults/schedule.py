"""Who is down in each round, and what state the network is in."""

import math
from bisect import bisect_right
from dataclasses import dataclass, field
from typing import NamedTuple

from p2pfl.config.faults import Phase

_REMEMBERED_ROUNDS = 16


class Exit(NamedTuple):
    """One time that a node goes down."""

    round: int
    phase: Phase
    graceful: bool
    back: int | None
    """The round in which it takes part again. If that is `round` itself, it restarts at once."""

    @property
    def first_missed(self) -> int:
        """The first round whose start it does not see."""
        return self.round + (self.phase != "start")


@dataclass(frozen=True)
class Conditions:
    """The partitions, losses and stragglers in force. Those that overlap add up."""

    partitions: tuple[dict[int, int], ...] = ()
    """Each gives nodes their side; the nodes that it leaves out are on one side together."""
    losses: tuple[tuple[float, frozenset[int] | None], ...] = ()
    """Each is a rate and the nodes on whose links it holds; None for all links."""
    stragglers: tuple[tuple[float, frozenset[int]], ...] = ()
    calm: bool = field(init=False)
    """No message is dropped, whoever sends it."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "calm", not (self.partitions or self.losses))

    def separates(self, a: int, b: int) -> bool:
        return any(side.get(a) != side.get(b) for side in self.partitions)

    def loss(self, a: int, b: int) -> float:
        lost = 0.0
        for rate, nodes in self.losses:
            if nodes is None or a in nodes or b in nodes:
                lost += (1 - lost) * rate
        return lost

    def slowdown(self, node: int) -> float:
        return math.prod((factor for factor, nodes in self.stragglers if node in nodes), start=1.0)


@dataclass(frozen=True)
class Schedule:
    absent: frozenset[int] = frozenset()
    """Nodes that are not started with the others."""
    joins: dict[int, int] = field(default_factory=dict)
    """The first round of each absent node that ever comes."""
    exits: dict[int, list[Exit]] = field(default_factory=dict)
    """Each node's exits, in order."""
    aggregator_exits: list[Exit] = field(default_factory=list)
    """Exits of whoever leads at the time, in order."""
    changes: tuple[tuple[int, Conditions], ...] = ((1, Conditions()),)
    """The rounds in which the conditions change, starting with round 1."""
    _down: dict[int, frozenset[int]] = field(default_factory=dict, init=False, compare=False, repr=False)

    def down(self, round: int) -> frozenset[int]:
        """The nodes that take no part at the start of this round, exits of the aggregator aside."""
        if round not in self._down:
            if len(self._down) == _REMEMBERED_ROUNDS:
                del self._down[next(iter(self._down))]
            down = {node for node in self.absent if self.joins.get(node, math.inf) > round}
            for node, exits in self.exits.items():
                past = bisect_right(exits, round, key=lambda exit: exit.first_missed)
                if past and (exits[past - 1].back or math.inf) > round:
                    down.add(node)
            self._down[round] = frozenset(down)
        return self._down[round]

    def just_restarted(self, node: int, round: int) -> bool:
        """Whether it came back in this round or the last, so soon after a crash that `down` never had it."""
        exits = self.exits.get(node, ())
        return any(exit.back and round - 1 <= exit.back <= min(round, exit.first_missed) for exit in exits)

    def conditions(self, round: int) -> Conditions:
        """The same object for as long as nothing changes. Round 0, the set-up, has those of round 1."""
        if len(self.changes) == 1:
            return self.changes[0][1]
        return self.changes[bisect_right(self.changes, round, lo=1, key=lambda change: change[0]) - 1][1]

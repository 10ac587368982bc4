"""The experimenter's side of a run: it starts nodes as the fault schedule says and hears their reports.

It knows who is really up. The nodes do not: nothing here ever reaches their protocols.
"""

import math
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from gossip.closing import Mean
from p2pfl.errors import RunFailed
from p2pfl.faults import Exit
from p2pfl.privacy.ledger import Account
from p2pfl.runtime.checkpoints import Saved
from p2pfl.runtime.journal import Journal
from p2pfl.runtime.plan import Plan
from p2pfl.runtime.stage import Stage

# Leaves each life room to refute its death this many times, before it would run into the next one's numbers.
INCARNATIONS_PER_LIFE = 2**16


class Birth(NamedTuple):
    node: int
    incarnation: int
    round: int
    joining: bool
    saved: Saved | None
    absent: tuple[int, ...]
    exit: Exit | None
    bytes_sent: int
    account: Account = (0, {})
    """Its part of the privacy ledger, for a node that cannot read the file."""


class Ending(NamedTuple):
    result: Mean
    metrics: dict[str, float]
    personal: Any
    """What this node alone holds of the model, if anything."""


class Supervisor:
    def __init__(self, plan: Plan, journal: Journal, start_node: Callable[[Birth], None]) -> None:
        self._plan = plan
        self._journal = journal
        self._start_node = start_node
        self.stage = Stage(plan, journal.round + 1)
        self.stage.advance(0, journal.round + 1)
        self.endings: dict[int, Ending] = {}
        self.running: set[int] = set()
        self._lives = [0] * plan.size
        self._exits = {node: deque(exits) for node, exits in plan.schedule.exits.items()}
        self._returns: dict[int, float] = {}
        """The nodes that are down, and the round in which each is due back."""
        self._absent: tuple[int, ...] = ()
        self._stranded: set[int] = set()
        self._frozen_endings: dict[int, Ending] = {}

    def begin(self) -> None:
        """Starts every node that the schedule has up, from the checkpoint if there is one."""
        journal, first = self._journal, self.stage.round
        self._returns = {
            node: self._plan.schedule.joins.get(node, math.inf) for node in self._plan.schedule.absent
        }
        self._returns |= journal.away
        # A resumed run does not replay its first round's crashes, which may be what stopped it.
        struck_until = first if journal.resumed else 0
        self.stage.aggregator_exits = max(self.stage.aggregator_exits, journal.aggregator_exits)
        for node, exits in self._exits.items():
            while exits and exits[0].round <= struck_until:
                self._returns[node] = exits.popleft().back or math.inf
        self._returns = {node: back for node, back in self._returns.items() if back > first}
        self._absent = tuple(sorted(self._returns))
        if self._plan.aggregated and journal.saved:
            journal.share_newest_results()
        for node in range(self._plan.size):
            if node not in self._returns:
                self._start(
                    node, max(first, journal.saved_round(node) + 1), journal.saved_round(node) < journal.round
                )
        self._check_for_silence(journal.time)

    # Reports from nodes

    def event(self, time: int, node: int, round: int, event: str, details: dict[str, Any]) -> None:
        self._journal.event(time, node, round, event, details)

    def completed(
        self, time: int, node: int, round: int, bytes_sent: int, metrics: dict[str, float], saved: Saved
    ) -> None:
        self._journal.completed(time, node, round, bytes_sent, metrics, saved)
        self.stage.advance(0, self._journal.round + 1)

    def skipped(self, node: int, round: int) -> None:
        self._journal.skipped(node, round)
        self.stage.advance(0, self._journal.round + 1)

    def noted(self, entry: dict[str, Any]) -> None:
        self._plan.protection.ledger.write(entry)

    def reached(self, time: int, round: int, stalled: bool = False) -> None:
        self.stage.advance(round)
        for node, back in sorted(self._returns.items()):
            if back <= self.stage.round:
                del self._returns[node]
                self._journal.away.pop(node, None)
                first = self._journal.round + 1 if stalled else int(back)
                self.event(time, node, first, "restarted" if self._lives[node] else "joined", {})
                self._start(node, first, True)

    def exited(self, time: int, node: int, bytes_sent: int, exit: Any, as_aggregator: bool) -> None:
        exit = Exit(*exit)
        self.event(time, node, exit.round, "leaving" if exit.graceful else "crashed", {"phase": exit.phase})
        self._returns[node] = exit.back or math.inf
        if as_aggregator:
            self._journal.aggregator_exits = self.stage.aggregator_exits = self.stage.aggregator_exits + 1
            self._journal.away[node] = self._returns[node]
        else:
            self._exits[node].popleft()
        self._stop(node, bytes_sent)
        self.reached(time, self.stage.round)
        self._check_for_silence(time)

    def stranded(self, time: int, node: int, round: int, bytes_sent: int) -> None:
        self.event(time, node, round, "gave up", {"reason": "no majority"})
        self._stranded.add(node)
        # It tries again when the schedule next gives it a chance.
        self._returns[node] = min([self.stage.next_heal or math.inf, *self._returns.values()])
        self._stop(node, bytes_sent)
        self._check_for_silence(time)

    def finished(
        self, node: int, bytes_sent: int, result: Any, metrics: dict[str, float], personal: Any
    ) -> None:
        self.endings[node] = Ending(Mean(*result), metrics, personal)
        self.running.discard(node)
        self._journal.bytes_sent[node] = bytes_sent

    def reopened(self, node: int) -> None:
        del self.endings[node]
        self.running.add(node)

    # What a driver finds out by itself

    def lost(self, time: int, node: int, cause: str) -> None:
        """A node died or froze, and the schedule had no part in it."""
        if node in self.running or node in self.endings:
            if node in self.endings:
                self._frozen_endings[node] = self.endings.pop(node)
            self.event(time, node, self._journal.saved_round(node) + 1, "lost", {"cause": cause})
            self._stop(node, self._journal.bytes_sent[node])
            self._check_for_silence(time)

    def found(self, node: int) -> None:
        """A frozen node is running again."""
        if node in self._frozen_endings:
            self.endings[node] = self._frozen_endings.pop(node)
        else:
            self.running.add(node)
        self._journal.enter(node, self._journal.saved_round(node) + 1)

    def _start(self, node: int, round: int, joining: bool) -> None:
        journal, exits = self._journal, self._exits.get(node)
        self._lives[node] += 1
        self._stranded.discard(node)
        incarnation = self._lives[node] * INCARNATIONS_PER_LIFE if joining else 0
        self.running.add(node)
        journal.enter(node, round)
        saved = journal.saved[node][1] if node in journal.saved else None
        exit = exits[0] if exits else None
        self._plan.protection.ledger.refresh()
        account = self._plan.protection.ledger.account(node)
        self._start_node(
            Birth(
                node,
                incarnation,
                round,
                joining,
                saved,
                self._absent,
                exit,
                journal.bytes_sent[node],
                account,
            )
        )

    def _stop(self, node: int, bytes_sent: int) -> None:
        self.running.discard(node)
        self._journal.leave(node, bytes_sent)
        self.stage.advance(0, self._journal.round + 1)

    def _check_for_silence(self, time: int) -> None:
        if self.running or self.endings:
            return
        next_return = min(self._returns.values(), default=math.inf)
        if next_return < math.inf:
            # No node can come to that round, so the schedule comes to them.
            self.reached(time, int(next_return), stalled=bool(self._stranded))
        elif self._stranded:
            minority = ", or let a minority continue with protocol.minority = true"
            raise RunFailed(
                f"the majority was lost after round {self._journal.round}: nodes "
                f"{_listed(sorted(self._stranded))} could not reach enough others to elect an aggregator. "
                f"Go on from there with --resume{'' if self._plan.experiment.privacy.secure else minority}"
            )
        else:
            raise RunFailed(f"every node is dead after round {self._journal.round}")


def _listed(nodes: list[int]) -> str:
    return ", ".join(map(str, nodes[:10])) + (f" and {len(nodes) - 10} more" if len(nodes) > 10 else "")

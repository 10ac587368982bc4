"""A node that its owner started. No supervisor watches it, so it keeps its own records and ends by itself."""

import contextlib
from pathlib import Path
from typing import Any

from gossip.averaging import Gossip
from gossip.closing import Mean
from gossip.farewell import Farewell
from gossip.message import Message
from gossip.raft import NoQuorum
from gossip.scheduler import SECOND
from p2pfl.errors import BadInput, RunFailed
from p2pfl.lan.lobby import Lobby, View
from p2pfl.lan.roster import read_roster
from p2pfl.report.records import Records, Report
from p2pfl.runtime.checkpoints import KEPT, Saved
from p2pfl.runtime.plan import Plan
from p2pfl.runtime.process import ProcessNode
from p2pfl.runtime.stage import Stage
from p2pfl.runtime.supervisor import Birth, Ending
from p2pfl.runtime.transport import LOBBY


class MemberNode(ProcessNode):
    def __init__(
        self,
        plan: Plan,
        birth: Birth,
        lobby: Lobby,
        roster_file: Path,
        records: Records,
        folder: Path,
        epoch: int,
    ) -> None:
        self._lobby = lobby
        self._roster_file = roster_file
        self._roster_problem = ""
        self._roster_changed = 0
        self._records = records
        self._founders = len(lobby.introductions)
        self._endings: dict[int, Ending] = {}
        self._returned = birth.incarnation > 0
        self.rounds = birth.round - 1
        super().__init__(plan, birth, Stage(plan, birth.round), lobby.transport, None, folder, epoch)
        self._farewell = Farewell(self.actor)
        self._gossips = isinstance(self.protocol, Gossip)
        lobby.view = self._view

    def serve(self) -> dict[int, Ending]:
        """The ending of each node that holds the final model. Only this node's has figures."""
        self.actor.spawn(self._end())
        if self._gossips:  # under the aggregator, Raft does this
            self.actor.spawn(self._mind_the_majority())
        self._watch_roster()
        try:
            while not self._endings:
                self.turn()
        except KeyboardInterrupt, BadInput, RunFailed:
            self.actor.members.say_goodbye()
            raise
        finally:
            self.actor.stop()
            self.abandon_work()
        return self._endings

    def log(self, event: str, round: int, details: dict[str, Any]) -> None:
        if event in ("suspected", "dead") and details["peer"] in self._farewell.settled:
            return  # it has finished
        self._records.event(self.actor.now, self.id, round, event, details)

    def completed(self, round: int, metrics: dict[str, float], snapshot: dict[str, Any]) -> None:
        report = Report(self.actor.now, self.bytes_sent, metrics, None)
        self._records.round(round, {self.id: report}, self._alive(), self.bytes_sent)
        self._records.sync()
        self.save(round, snapshot)
        self.rounds = round

    def save(self, round: int, snapshot: dict[str, Any]) -> Saved:
        name = super().save(round, snapshot)
        for old in states_in(self.folder)[KEPT:]:
            old.unlink()
        return name

    async def reach(self, round: int, phase: str) -> None:
        if phase != "start":
            return
        if self._returned and (budget := self.plan.protection.budget):
            budget.presume_spent(self.id, round - 1)  # its ledger may have gone with its disk
        if self._gossips:
            await self.actor.until(self._has_majority)  # else an unplugged node would race on alone

    def receive(self, message: Message) -> None:
        if message.kind == LOBBY:
            self._lobby.receive(message)
        else:
            super().receive(message)

    def status(self) -> dict[str, Any]:
        waiting = self._gossips and not self._has_majority()
        state = "finished" if self._farewell.result else "waiting for a majority" if waiting else "training"
        return super().status() | {"state": state}

    async def _live(self) -> None:
        with contextlib.suppress(NoQuorum):
            return await self.protocol.run(self._deliver)
        if not self._farewell.result:
            raise self._stranded()

    async def _deliver(self, result: Mean | None) -> None:
        if result and not self._gossips:
            self._farewell.finish((0, 0), result)  # it was committed, so there is no other
        elif result and self._has_majority():
            if self.plan.experiment.privacy.secure and not result.contributors:
                raise RunFailed(
                    "too few nodes are left to open the closing average under privacy.secure; "
                    "once the others are back, go on with --resume"
                )
            self._farewell.finish(self.actor.members.stamp, result)

    async def _end(self) -> None:
        result = await self._farewell.agree()
        metrics = await self.learner.conclude(result.model)
        self._endings = dict.fromkeys(self._farewell.settled, Ending(result, {}, None))
        self._endings[self.id] = Ending(result, metrics, self.learner.personal)

    async def _mind_the_majority(self) -> None:
        actor, wait = self.actor, round(self.plan.experiment.protocol.quorum_wait * SECOND)

        def at_ease() -> bool:
            return self._has_majority() or self._farewell.result is not None

        while True:
            await actor.until(lambda: not at_ease())
            actor.log("no quorum", alive=len(self._alive()), voters=len(self._members()))
            if not await actor.until(at_ease, actor.now + wait):
                raise self._stranded()

    def _members(self) -> set[int]:
        """The founders, and those who have been added and have come."""
        standings = self.actor.members.standings
        return {node for node in range(self.plan.size) if node < self._founders or standings[node] > 1}

    def _alive(self) -> set[int]:
        return set(range(self.plan.size)) - self.actor.members.dead

    def _has_majority(self) -> bool:
        return 2 * len(self._alive()) > len(self._members())

    def _stranded(self) -> RunFailed:
        roster = self._lobby.roster
        lost = [roster[node].name for node in sorted(self._members() - self._alive()) if node < len(roster)]
        return RunFailed(
            f"no majority of the roster is within reach after round {self.rounds}: "
            f"{', '.join(lost) or 'the others'} did not come back within protocol.quorum_wait. "
            "Once they can be reached, go on with --resume"
        )

    def _view(self, peer: int) -> View | None:
        members = self.actor.members
        if self._farewell.result:
            return None
        return View(True, True, tuple(members.dead), members.standings[peer])

    def _watch_roster(self) -> None:
        """An owner lets a node in by appending its entry. A half-saved file changes nothing."""
        self.actor.call_later(SECOND // 2, self._watch_roster)
        known = self._lobby.roster
        try:
            changed = self._roster_file.stat().st_mtime_ns
            if changed == self._roster_changed:
                return
            self._roster_changed = changed
            roster = read_roster(self._roster_file)
            if roster[: len(known)] != known or len(roster) > self.plan.size:
                raise BadInput(
                    f"while a run lasts, entries can only be appended, up to {self.plan.size} in all"
                )
        except (OSError, BadInput) as error:
            if str(error) != self._roster_problem:
                self._roster_problem = str(error)
                self.actor.log("roster ignored", reason=str(error))
            return
        for node in range(len(known), len(roster)):
            known.append(roster[node])
            self.actor.log("admitted", peer=node, name=roster[node].name)
        self.transport.admit([member.peer for member in known])


def states_in(folder: Path) -> list[Path]:
    """The newest first."""
    return sorted(folder.glob("node-*.state"), reverse=True)

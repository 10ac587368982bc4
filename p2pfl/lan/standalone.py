"""`p2pfl node` from start to end: agreeing, rejoining, training and the run folder."""

import contextlib
import glob
import sys
import time
from pathlib import Path
from typing import Any

from gossip.scheduler import SECOND
from p2pfl.config.data import BUILT_IN
from p2pfl.config.experiment import Experiment
from p2pfl.errors import BadInput
from p2pfl.lan import site
from p2pfl.lan.lobby import Lobby
from p2pfl.lan.member import MemberNode, states_in
from p2pfl.lan.roster import Key, Member, interface, split_address
from p2pfl.report import folder as run_folder
from p2pfl.report import table
from p2pfl.report.progress import Progress
from p2pfl.report.records import Records
from p2pfl.report.run import Run
from p2pfl.report.table import Row
from p2pfl.runtime import storage
from p2pfl.runtime.machines import allow_many_sockets
from p2pfl.runtime.plan import Plan
from p2pfl.runtime.process import GOODBYE_LINGER_MS, clock
from p2pfl.runtime.summary import summarised
from p2pfl.runtime.supervisor import INCARNATIONS_PER_LIFE, Birth
from p2pfl.runtime.transport import Transport

SEATS = 16
"""How many nodes can be added to a running federation."""
_ACCORD = "accord"


def run_node(
    experiment: Experiment,
    roster_file: Path,
    roster: list[Member],
    node: int,
    key: Key,
    own_rows: bool,
    out: Path | str,
    resume: bool,
    wait: float,
    listen: str | None,
    progress: bool,
) -> Run:
    """`out` is the run folder or, as a string, the name from which to make one."""
    began = time.monotonic()
    experiment.check_real()
    kept = _read_accord(out) if resume and isinstance(out, Path) else None
    host, port = split_address(roster[node].address)
    allow_many_sockets()
    peers, patience = [member.peer for member in roster], experiment.protocol.failure_timeout
    transport = Transport(node, peers, key.curve, patience, f"tcp://{listen or f'{interface(host)}:{port}'}")
    lobby = Lobby(node, roster, transport, site.comparable(experiment), wait, _say, kept and kept["accord"])
    with contextlib.ExitStack() as stack:
        stack.callback(transport.close, GOODBYE_LINGER_MS)
        plan = stack.enter_context(site.agreed_plan(experiment, lobby, key, own_rows, SEATS))
        if kept and (kept["node"], kept["fingerprint"]) != (node, plan.fingerprint):
            raise BadInput(f"cannot resume {out}: its key, data or model has changed since")
        if kept:
            plan.resume()
        if not lobby.is_founder:
            lobby.muster()
        # Only now, so that a node which never found its peers leaves no folder in the way of the next try.
        folder = out if isinstance(out, Path) else run_folder.fresh_path(out)
        stack.enter_context(run_folder.claimed(folder, plan.experiment, resume))
        stack.enter_context(plan.protection.begun(folder, True))
        bar = stack.enter_context(Progress(experiment.rounds, progress))
        records = stack.enter_context(contextlib.closing(Records(folder, plan, bar.show)))
        birth, elapsed = _birth(plan, lobby, folder, records, kept)
        member = MemberNode(
            plan, birth, lobby, roster_file, records, folder / "checkpoints", clock() - elapsed
        )
        return _carry_out(plan, member, lobby, folder, records, began)


def own_source(experiment: Experiment, node: int, data: Path | None) -> tuple[Experiment, bool]:
    """The experiment with only this node's files, and whether its rows are its own or a share of a whole."""
    settings = experiment.data
    source = str(data.absolute()) if data else _entry(settings.source, node, "data.source")
    test = _entry(settings.test, node, "data.test")
    if not data and not isinstance(settings.source, list):
        is_pattern = glob.has_magic(Path(source).name) and not Path(source).exists()
        if source in BUILT_IN or is_pattern or settings.partition or settings.column:
            return experiment, False
    return experiment.replace("data", source=source, test=test), True


def _entry(value: Any, node: int, name: str) -> Any:
    if not isinstance(value, list):
        return value
    if node >= len(value):
        raise BadInput(f"{name} lists {len(value)} files, and none for node {node}; add one, or use --data")
    return value[node]


def _read_accord(folder: Path) -> dict[str, Any] | None:
    path = folder / "checkpoints" / _ACCORD
    try:
        return storage.read(path) if path.exists() else None
    except storage.Damaged as error:
        raise BadInput(f"cannot resume {folder}: {error}; rejoin the others with another --out") from None


def _birth(
    plan: Plan, lobby: Lobby, folder: Path, records: Records, kept: dict[str, Any] | None
) -> tuple[Birth, int]:
    """Where this life begins, and the time that earlier ones have taken."""
    checkpoints = folder / "checkpoints"
    checkpoints.mkdir(exist_ok=True)
    saved, skipped = None, []
    for path in states_in(checkpoints):
        try:
            saved = storage.read(path)
            break
        except storage.Damaged as error:
            skipped.append(str(error))
            path.unlink()
    round = saved["round"] if saved else 0
    records.rewind(round)
    last = next(reversed(table.read(folder / "rounds.csv")), {})
    elapsed = int(last.get("time", 0) * SECOND)

    # The disk may be new and the peers may have restarted too, so both are asked.
    earlier = [kept["incarnation"] if kept else 0, *(view.standing // 2 for view in lobby.views.values())]
    incarnation = 0 if lobby.is_founder else max(earlier) + INCARNATIONS_PER_LIFE
    own = {"node": lobby.node, "incarnation": incarnation, "fingerprint": plan.fingerprint}
    storage.write(checkpoints / _ACCORD, own | {"accord": lobby.accord})
    joining = not lobby.is_founder and any(view.running for view in lobby.views.values())
    if not lobby.is_founder:
        records.event(elapsed, lobby.node, round + 1, "resumed" if kept else "joined", {"skipped": skipped})
    empty_seats = tuple(range(len(lobby.introductions), plan.size))
    sent = last.get("bytes_sent", 0)
    return Birth(lobby.node, incarnation, round + 1, joining, saved, empty_seats, None, sent), elapsed


def _carry_out(
    plan: Plan, member: MemberNode, lobby: Lobby, folder: Path, records: Records, began: float
) -> Run:
    def progress() -> Row:
        names = [each.name for each in lobby.roster]
        own = {"node": member.id, "names": names, "bytes_sent": member.bytes_sent}
        return {"rounds": member.rounds, "nodes": len(names)} | own

    def work() -> tuple[Any, Row]:
        endings = member.serve()
        lobby.transport.close(GOODBYE_LINGER_MS)
        # Of a node that was added, the others know no count that they could write down.
        founders = len(lobby.introductions)
        unknown: Any = None
        plan.rows = [
            rows if node < founders or node == member.id else unknown for node, rows in enumerate(plan.rows)
        ]
        model, figures = plan.conclude(folder, endings, records.last_evaluated)
        figures["notes"].append("The scores and the traffic are this node's own.")
        return model, figures

    return summarised(plan, folder, began, work, progress)


def _say(text: str) -> None:
    print(f"p2pfl: {text}", file=sys.stderr, flush=True)

"""A run from start to end, under either driver."""

import contextlib
import gc
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gossip.scheduler import SECOND
from p2pfl.config.experiment import Experiment
from p2pfl.errors import BadInput, RunFailed
from p2pfl.report import folder as run_folder
from p2pfl.report.progress import Progress
from p2pfl.report.records import Records
from p2pfl.report.run import Run
from p2pfl.report.table import Row
from p2pfl.runtime import footprint
from p2pfl.runtime.checkpoints import Checkpoints
from p2pfl.runtime.journal import Journal
from p2pfl.runtime.launcher import Launcher
from p2pfl.runtime.machines import Machines, ThisMachine
from p2pfl.runtime.plan import Plan, planned
from p2pfl.runtime.simulator import Simulation
from p2pfl.runtime.summary import summarised


@contextlib.contextmanager
def _collected_afterwards() -> Iterator[None]:
    """Nodes hold the run's data in cycles. Freezing what came before lets one quick pass free them."""
    thresholds = gc.get_threshold()
    gc.freeze()
    try:
        yield
    finally:
        gc.collect()
        gc.unfreeze()
        gc.set_threshold(*thresholds)


@_collected_afterwards()
def conduct(
    experiment: Experiment,
    real: bool,
    out: Path | str,
    resume: bool,
    progress: bool,
    on_round: Callable[[Row], None] | None,
    machines: Machines | None = None,
) -> Run:
    """`out` is the run folder or, as a string, the name from which to make one."""
    began = time.monotonic()
    if real or machines:
        experiment.check_real()
    machines = machines or (ThisMachine() if real else None)
    with machines.planned(experiment) if machines else planned(experiment, experiment.train.workers) as plan:
        if machines is None:
            footprint.check(plan, real=False)
            # Nodes make few cycles, and a pass over all of their state after every few hundred messages
            # would make a round's cost grow with the square of their number.
            gc.set_threshold(max(gc.get_threshold()[0], 200 * plan.size))
        folder = out if isinstance(out, Path) else run_folder.fresh_path(out)
        with (
            run_folder.claimed(folder, plan.experiment, resume),
            plan.protection.begun(folder, machines is not None),
            Progress(experiment.rounds, progress) as bar,
        ):

            def show(row: Row) -> None:
                bar.show(row)
                if on_round:
                    on_round(row)

            with contextlib.closing(Records(folder, plan, show)) as records:
                return _carry_out(plan, machines, folder, records, resume, began)


def _carry_out(
    plan: Plan, machines: Machines | None, folder: Path, records: Records, resume: bool, began: float
) -> Run:
    checkpoints = Checkpoints(folder)
    # A round that is lost has been charged to the privacy budget all the same.
    save_every = 0 if machines or plan.experiment.privacy.dp else plan.experiment.protocol.checkpoint_every
    journal = Journal(plan, records, checkpoints, save_every)
    if resume:
        plan.resume()
        journal.resume()

    def work() -> tuple[Any, Row]:
        try:
            if machines:
                endings = Launcher(plan, journal, checkpoints, folder, machines).run().endings
            else:
                endings = Simulation(plan, journal).run().endings
            journal.finish()
            module, figures = plan.conclude(folder, endings, records.last_evaluated)
        except BadInput, RunFailed, KeyboardInterrupt:
            journal.save()
            raise
        return module, figures | (machines.scores(endings) if machines else {})

    def progress() -> Row:
        row = {"rounds": journal.round, "nodes": plan.size, "bytes_sent": sum(journal.bytes_sent)}
        return row if machines else row | {"virtual_seconds": journal.time / SECOND}

    return summarised(plan, folder, began, work, progress)

"""How any run ends, well or badly: with summary.json and report.html."""

import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from p2pfl.errors import BadInput, RunFailed
from p2pfl.report import page
from p2pfl.report.folder import FORMAT, write_json
from p2pfl.report.run import Run
from p2pfl.report.table import Row
from p2pfl.runtime.plan import Plan


def summarised(
    plan: Plan, folder: Path, began: float, work: Callable[[], tuple[Any, Row]], progress: Callable[[], Row]
) -> Run:
    """`work` gives the final model and its figures. `progress` says how far the run got, in either case."""

    def write(status: str, figures: Row) -> None:
        summary = {"format": FORMAT, "status": status, **progress(), **figures}
        summary |= {"seconds": round(time.monotonic() - began, 3), "trainer": plan.engine.trainer}
        plan.protection.amend(summary, folder)
        write_json(folder / "summary.json", summary)
        page.write(folder)

    (folder / "summary.json").unlink(missing_ok=True)
    try:
        model, figures = work()
    except (BadInput, RunFailed, KeyboardInterrupt) as error:
        write("failed", {"error": str(error) or "interrupted"})
        error.add_note(f"what was done is saved in {folder}")
        raise
    write("finished", figures)
    shutil.rmtree(folder / "checkpoints")
    run = Run(folder)
    run.model = model
    return run

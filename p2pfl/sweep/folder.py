"""The sweep's folder: sweep.json lists the runs, and each run has a run folder beside it."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from p2pfl.errors import BadInput, check_format
from p2pfl.report import folder as run_folder
from p2pfl.report import page, table
from p2pfl.sweep.grid import Trial

FORMAT = 1
INDEX = "sweep.json"


def read_index(folder: Path) -> list[dict[str, Any]]:
    """For each run: `folder`, `values`, `seed` and, if it failed before it had a folder, `error`."""
    path = folder / INDEX
    try:
        index = json.loads(path.read_bytes())
        check_format(folder, index["format"], FORMAT)
        return index["runs"]
    except BadInput:
        raise
    except FileNotFoundError, NotADirectoryError:
        raise BadInput(f"{folder} is not a sweep's folder: it has no {INDEX}") from None
    except (ValueError, KeyError, TypeError) as error:
        raise BadInput(f"{path} is damaged: {error}") from None


def pending(folder: Path, trials: list[Trial], resume: bool) -> list[int]:
    """The places of the trials that have not finished. Refuses a folder that this sweep would damage."""
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        earlier = read_index(folder)
        if not resume:
            raise BadInput(f"{folder} already holds a sweep; choose another --out, or add --resume")
        names = {trial.name for trial in trials}
        for run in earlier:
            if run["folder"] not in names:
                raise BadInput(
                    f"cannot resume {folder}: its run {run['folder']} is not in this sweep; "
                    "repeat the same --vary and --seeds, to which you may add values and seeds"
                )
        for trial in trials:
            run_folder.check(folder / trial.name, trial.experiment, resume)
    summaries = (run_folder.read_summary(folder / trial.name) or {} for trial in trials)
    return [place for place, summary in enumerate(summaries) if summary.get("status") != "finished"]


@contextlib.contextmanager
def claimed(folder: Path, trials: list[Trial], resume: bool) -> Iterator[Callable[[int, str], None]]:
    """Holds the folder for one sweep, and gives the function that records a trial's failure."""
    runs = [{"folder": each.name, "values": each.values, "seed": each.experiment.seed} for each in trials]

    def save() -> None:
        run_folder.write_json(folder / INDEX, {"format": FORMAT, "runs": runs})

    def record_failure(place: int, error: str) -> None:
        run = folder / trials[place].name
        if not (run / "experiment.toml").is_file():
            runs[place]["error"] = error
            save()
        elif run_folder.read_summary(run) is None:
            _close_abandoned(run, error)

    with run_folder.locked(folder):
        pending(folder, trials, resume)
        save()
        yield record_failure


def _close_abandoned(folder: Path, error: str) -> None:
    """A run whose process was killed could not say so itself."""
    rounds = len(table.read(folder / "rounds.csv"))
    summary = {"format": run_folder.FORMAT, "status": "failed", "rounds": rounds, "error": error}
    run_folder.write_json(folder / "summary.json", summary)
    page.write(folder)

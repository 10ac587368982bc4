"""The Python interface. Torch is imported only once the settings have been checked."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from p2pfl.config.experiment import Experiment
from p2pfl.config.loading import load
from p2pfl.report import folder
from p2pfl.report.run import Run
from p2pfl.report.table import Row

_SHORTHANDS = {"test": "data.test", "loss": "train.loss", "metrics": "train.metrics"}


def simulate(
    file: str | Path | None = None,
    *,
    out: str | Path | None = None,
    resume: bool = False,
    progress: bool = True,
    on_round: Callable[[Row], None] | None = None,
    **settings: Any,
) -> Run:
    """Runs every node in this process, in virtual time.

    Each setting of the experiment file is a keyword: a dict or a typed object for a table, or just its
    main value, as in `model=lambda: MyNet()`, `data=train_set` or `topology="ring"`. `test`, `loss` and
    `metrics` are short for `data.test`, `train.loss` and `train.metrics`. Keywords override `file`.

    The run is saved in `out`, by default a new folder under runs/. `on_round` is called with each row of
    rounds.csv. Raises BadInput or RunFailed.
    """
    return run(load(file, dotted(settings)), False, _destination(file, out), resume, progress, on_round)


def launch(
    file: str | Path | None = None,
    *,
    out: str | Path | None = None,
    resume: bool = False,
    progress: bool = True,
    on_round: Callable[[Row], None] | None = None,
    **settings: Any,
) -> Run:
    """As `simulate`, with a real process for each node on this machine, talking ZeroMQ."""
    return run(load(file, dotted(settings)), True, _destination(file, out), resume, progress, on_round)


def run(
    experiment: Experiment,
    real: bool,
    out: Path | str,
    resume: bool,
    progress: bool,
    on_round: Callable[[Row], None] | None = None,
    machines: Any = None,
) -> Run:
    """`out` is the run folder or, as a string, the name from which to make one."""
    if folder.is_finished(out, experiment, resume):
        return Run(out, experiment)
    from p2pfl.runtime.conduct import conduct

    return conduct(experiment, real, out, resume, progress, on_round, machines)


def dotted(settings: dict[str, Any]) -> list[tuple[str, Any]]:
    """Keywords as `--set` would give them. A shorthand comes after the table that it belongs in."""
    pairs = [(_SHORTHANDS.get(key, key), value) for key, value in settings.items() if value is not None]
    return sorted(pairs, key=lambda pair: "." in pair[0])


def _destination(file: str | Path | None, out: str | Path | None) -> Path | str:
    return Path(out) if out is not None else Path(file or "run").stem

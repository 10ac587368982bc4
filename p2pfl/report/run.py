"""A run, as Python users hold it."""

from __future__ import annotations  # else `inspect.signature` fails on what only type checkers import

import functools
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from p2pfl.errors import BadInput
from p2pfl.report import table
from p2pfl.report.folder import read_summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from p2pfl.config.experiment import Experiment
    from p2pfl.predict import Predictions

_SCORES = ("accuracy", "auc", "train_auc", "mae", "inertia", "davies_bouldin", "loss")


class Run:
    """A view of a run folder. `Run("runs/first")` opens an earlier one."""

    def __init__(self, folder: str | Path, experiment: Experiment | None = None) -> None:
        self.folder = Path(folder)
        self._experiment = experiment
        summary = read_summary(self.folder)
        if summary is None:
            raise BadInput(f"{folder} has no summary.json: it is not a run folder, or its run has not ended")
        self.summary = summary

    @property
    def accuracy(self) -> float | None:
        """Of the final model on the test set; None for regression."""
        return self.summary.get("accuracy")

    @property
    def loss(self) -> float | None:
        return self.summary.get("loss")

    @functools.cached_property
    def model(self) -> Any:
        """The final model. For an earlier run, this builds the network that experiment.toml names."""
        from p2pfl.config.loading import load
        from p2pfl.runtime.plan import planned

        with planned(self._experiment or load(self.folder / "experiment.toml")) as plan:
            return plan.restore(self.folder)

    def predict(
        self, *inputs: Any, probabilities: bool = False, node: int | None = None, model: Any = None
    ) -> Predictions:
        """The final model on new rows: files as `p2pfl predict` takes them, or arrays.

        `node` chooses that node's personal model. `model` is needed again only for an earlier run whose
        model was passed from Python.
        """
        from p2pfl.predict import predict

        if model is None:
            model = self._experiment.model.name if self._experiment else vars(self).get("model")
        return predict(self.folder, inputs, probabilities, node, model)

    @functools.cached_property
    def metrics(self) -> list[table.Row]:
        """A row per round and node, ready for `pandas.DataFrame`."""
        return table.read(self.folder / "metrics.csv")

    @functools.cached_property
    def rounds(self) -> list[table.Row]:
        """A row per round."""
        return table.read(self.folder / "rounds.csv")

    @functools.cached_property
    def events(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in (self.folder / "events.jsonl").read_bytes().splitlines()]

    def plot(self, *names: str, against: str = "round") -> Figure:
        """A matplotlib figure of these columns of rounds.csv, or "label_mix"; by default accuracy and loss.

        `against` is "round", "time" or "bytes".
        """
        from p2pfl.report import page, plot
        from p2pfl.report.history import History

        return plot.plot(page.charts(History(self.folder), against), names)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    def __str__(self) -> str:
        """The closing summary."""
        s = self.summary
        if s["status"] != "finished":
            return f"Failed after {s['rounds']} rounds: {s['error']}"
        measure = "accuracy" if "accuracy" in s else "loss"
        scores = (f"{name} {s[name]:.4f}" for name in _SCORES if s.get(name) is not None)
        lines = [
            f"Finished {s['rounds']} rounds in {s['seconds']:.1f} s; {s['survivors']} of {s['nodes']} nodes "
            f"survived and {s['bytes_sent'] / 1e6:,.1f} MB were sent.",
        ]
        if s.get("personal") and s.get(f"local_{measure}") is not None:
            lines.append(
                f"Personal models:   mean {measure} {s[f'local_{measure}']:.4f} on their own test rows"
            )
        lines.append(f"Final model:       {', '.join(scores)}")
        if s.get(f"node_{measure}") is not None:
            worst = f", worst {s['worst_node_accuracy']:.4f}" if measure == "accuracy" else ""
            lines.append(f"Nodes' own models: mean {measure} {s[f'node_{measure}']:.4f}{worst}")
        return "\n".join([*lines, *s["notes"], f"Saved in {self.folder}"])

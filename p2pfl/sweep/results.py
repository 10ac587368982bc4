"""A sweep, as Python users hold it, and its two tables."""

from __future__ import annotations  # else `inspect.signature` fails on what only type checkers import

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any

from p2pfl.report import table
from p2pfl.report.charts import MAX_SERIES, Chart
from p2pfl.report.confidence import described, headlines, mean_of
from p2pfl.report.folder import read_summary
from p2pfl.report.run import Run
from p2pfl.report.table import Row
from p2pfl.sweep.folder import read_index

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_NOTES = 5


class Sweep:
    """A view of a sweep's folder. `Sweep("runs/grid")` opens an earlier one."""

    CAPTION = "Means over seeds, ± half the width of the 95% confidence interval."

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self._index = read_index(self.folder)
        self.keys: list[str] = list(self._index[0]["values"])
        """The settings that were varied."""

    @functools.cached_property
    def rows(self) -> list[Row]:
        """runs.csv: for each run its values, seed, status, folder, error, and the figures of its summary."""
        rows = []
        for run in self._index:
            summary = read_summary(self.folder / run["folder"]) or {}
            error = summary.get("error", run.get("error"))
            status = summary.get("status", "failed" if error else "unfinished")
            figures = {
                # A varied setting such as `rounds` may share its name with a figure.
                f"final_{name}" if name in self.keys else name: value
                for name, value in summary.items()
                if isinstance(value, int | float) and name != "format"
            }
            row = run["values"] | {"seed": run["seed"], "status": status} | figures
            rows.append(row | {"folder": run["folder"], "error": error})
        return rows

    @functools.cached_property
    def cells(self) -> list[list[Row]]:
        """`rows`, grouped by combination of values."""
        cells: dict[tuple[Any, ...], list[Row]] = {}
        for row in self.rows:
            cells.setdefault(tuple(row[key] for key in self.keys), []).append(row)
        return list(cells.values())

    @functools.cached_property
    def figures(self) -> list[str]:
        """The names of the numbers that finished runs reported."""
        names = dict.fromkeys(name for row in self.rows if row["status"] == "finished" for name in row)
        return [name for name in names if name not in (*self.keys, "seed", "status", "folder", "error")]

    @functools.cached_property
    def table(self) -> list[Row]:
        """results.csv: for each combination, `NAME_mean` and `NAME_ci95` over its finished runs."""
        results = []
        for cell in self.cells:
            finished = [row for row in cell if row["status"] == "finished"]
            result = {key: cell[0][key] for key in self.keys}
            result |= {"runs": len(finished), "failed": sum(row["status"] == "failed" for row in cell)}
            for name in self.figures:
                mean, margin = mean_of(finished, name)
                result |= {f"{name}_mean": mean, f"{name}_ci95": margin}
            results.append(result)
        return results

    @property
    def runs(self) -> list[Run]:
        """The runs that finished."""
        return [Run(self.folder / row["folder"]) for row in self.rows if row["status"] == "finished"]

    @property
    def failed(self) -> list[Row]:
        return [row for row in self.rows if row["status"] == "failed"]

    def charts(self, against: str = "round") -> list[Chart]:
        from p2pfl.report import curves
        from p2pfl.sweep import page

        return [*page.finals(self), *curves.of_groups(page.groups(self)[:MAX_SERIES], against)]

    def plot(self, *names: str, against: str = "round") -> Figure:
        """As `Run.plot`, with a line for each combination. "final_NAME" is a figure against a setting."""
        from p2pfl.report.plot import plot

        return plot(self.charts(against), names)

    def save(self) -> None:
        from p2pfl.sweep import page

        columns = [*self.keys, "seed", "status", *self.figures, "folder", "error"]
        table.write(self.folder / "runs.csv", columns, self.rows)
        table.write(self.folder / "results.csv", self.table[0], self.table)
        page.write(self)

    def __repr__(self) -> str:
        return f"Sweep({str(self.folder)!r})"

    def __str__(self) -> str:
        lines = self.headlines()
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        text = ["  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in lines]
        if any(row["runs"] > 1 for row in self.table):
            text.append(self.CAPTION)
        text += list(dict.fromkeys(note for run in self.runs for note in run.summary["notes"]))[:MAX_NOTES]
        text += [f"Failed: {row['folder']}: {row['error']}" for row in self.failed]
        return "\n".join([*text, f"Saved in {self.folder}"])

    def headlines(self) -> list[list[str]]:
        """A header, and a line for each combination."""
        figures = headlines(self.figures) + ["survivors"] * ("survivors" in self.figures)
        lines = [[*self.keys, "runs", *figures]]
        for row, cell in zip(self.table, self.cells, strict=True):
            runs = f"{row['runs']}" + f" of {len(cell)}" * (row["runs"] < len(cell))
            means = (described(row[f"{name}_mean"], row[f"{name}_ci95"]) for name in figures)
            lines.append([*(str(row[key]) for key in self.keys), runs, *means])
        return lines

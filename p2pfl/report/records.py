"""What a run writes down as it goes: metrics.csv, rounds.csv, ranges.csv, events.jsonl and links.jsonl."""

import json
import os
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gossip.learner import Array
from gossip.scheduler import SECOND
from p2pfl.report import network
from p2pfl.report.table import Row, Table, read
from topologies.spectra import spectral_gap

if TYPE_CHECKING:
    from p2pfl.runtime.plan import Plan


class Report(NamedTuple):
    """One node's account of one round."""

    time: int
    bytes_sent: int
    metrics: dict[str, float]
    model: Array | None
    """Only of an evaluated node, and only in a simulation."""


class Records:
    def __init__(self, folder: Path, plan: Plan, on_round: Callable[[Row], None]) -> None:
        self._folder = folder
        self._plan = plan
        self._on_round = on_round
        self._metrics = Table(folder / "metrics.csv", ["round", "node", "time", "bytes_sent", "train_loss"])
        self._rounds = Table(folder / "rounds.csv", ["round", "time", "bytes_sent", "alive", "components"])
        self._ranges = Table(folder / "ranges.csv", ["round"])
        # A resume may yet be refused, and must then change nothing.
        if not (folder / "network.json").exists():
            network.describe(folder, plan)
        self._events = (folder / "events.jsonl").open("a", encoding="utf-8")
        self._shape: tuple[object, Row] = (None, {})
        self.last_evaluated: Row = {}

    def event(self, time: int, node: int | None, round: int, event: str, details: dict[str, Any]) -> None:
        line = {"time": time / SECOND, "node": node, "round": round, "event": event, **details}
        print(json.dumps(line), file=self._events, flush=True)

    def round(self, round: int, reports: dict[int, Report], alive: set[int], bytes_sent: int) -> None:
        self._metrics.append(
            [
                {"round": round, "node": node, "time": time / SECOND, "bytes_sent": sent, **metrics}
                for node, (time, sent, metrics, _) in sorted(reports.items())
            ]
        )
        row: Row = {
            "round": round,
            "bytes_sent": bytes_sent,
            "alive": len(alive),
            **self._connectivity(round, alive),
            **self._plan.protection.spent(round),
        }
        if reports:
            row["time"] = max(report.time for report in reports.values()) / SECOND
        ordered = [reports[node] for node in sorted(reports)]
        if losses := [report.metrics["train_loss"] for report in ordered if "train_loss" in report.metrics]:
            row["train_loss"] = statistics.fmean(losses)
        if evaluated := [report for report in ordered if "loss" in report.metrics]:
            row |= spread([report.metrics for report in evaluated])
            if models := [report.model for report in evaluated if report.model is not None]:
                row["consensus_distance"] = consensus_distance(models)
            self.last_evaluated = row
        self._ranges.append([{"round": round} | extremes([report.metrics for report in ordered])])
        self._rounds.append([row])
        self._on_round(row)

    def rewind(self, round: int) -> None:
        """Drops the rounds that a resumed run will do again. Events stay: they did happen."""
        for each in (self._metrics, self._ranges, self._rounds):
            each.keep_until(round)
        network.describe(self._folder, self._plan)
        network.rewind(self._folder, round)
        for row in read(self._folder / "rounds.csv"):
            if row.get("loss") is not None:
                self.last_evaluated = row

    def sync(self) -> None:
        """Puts the rows on disk, ahead of the checkpoint that counts on them."""
        for name in ("metrics.csv", "rounds.csv"):
            with (self._folder / name).open("rb") as file:
                os.fsync(file.fileno())

    def close(self) -> None:
        self._events.close()

    def _connectivity(self, round: int, alive: set[int]) -> Row:
        """Of the links that the live nodes come to use, once they have heard of every change."""
        plan = self._plan
        partitions = plan.schedule.conditions(round).partitions
        if self._shape[0] != (alive, partitions):
            sides: dict[object, set[int]] = {}
            for node in alive:
                sides.setdefault(tuple(side.get(node) for side in partitions), set()).add(node)
            shape: Row = {"components": len(sides)}
            everyone, repairs = frozenset(range(plan.size)), []
            if not plan.aggregated and not plan.overlay.schedule:  # changing links have no one gap
                links = [plan.overlay.without(everyone - side) for side in sides.values()]
                shape = {"components": sum(each.components for each in links), "spectral_gap": 0.0}
                for graph in (each.graph() for each in links):
                    repairs += [link for link in graph.edges if not plan.graph.has_edge(*link)]
                    if shape["components"] == 1:
                        shape["spectral_gap"] = spectral_gap(graph, plan.rows)
            network.record_change(self._folder, round, everyone - alive, list(sides.values()), repairs)
            self._shape = ((alive, partitions), shape)
        return self._shape[1]


def spread(metrics: list[dict[str, float]]) -> Row:
    """The mean of each metric over the nodes and, for accuracies, the worst and the standard deviation."""
    row: Row = {}
    for name in dict.fromkeys(name for each in metrics for name in each if name != "train_loss"):
        values = [each[name] for each in metrics if name in each]
        row[name] = statistics.fmean(values)
        if name in ("accuracy", "local_accuracy"):
            row |= {f"worst_{name}": min(values), f"{name}_std": float(np.std(values))}
    return row


def extremes(metrics: list[dict[str, float]]) -> Row:
    """The lowest and the highest value of each metric among the nodes."""
    row: Row = {}
    for name in dict.fromkeys(name for each in metrics for name in each):
        values = [each[name] for each in metrics if name in each]
        row |= {f"{name}_min": min(values), f"{name}_max": max(values)}
    return row


def consensus_distance(models: list[Array]) -> float:
    """The root mean square distance of the models from their mean (Kong et al., 2021)."""
    if all(model is models[0] for model in models):
        return 0.0
    mean = sum(models[1:], models[0]) / len(models)
    return float(np.sqrt(statistics.fmean(float(np.square(model - mean).sum()) for model in models)))

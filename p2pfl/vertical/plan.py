"""The plan of a vertical run: a party for each file."""

import functools
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np
import safetensors.numpy

from gossip.actor import Actor
from gossip.driver import Start
from p2pfl.config.experiment import Experiment
from p2pfl.data.tables import Schema
from p2pfl.errors import BadInput, RunFailed
from p2pfl.faults import Schedule
from p2pfl.report.folder import write_model
from p2pfl.report.table import Row
from p2pfl.runtime.plan import Plan
from p2pfl.runtime.storage import checksum
from p2pfl.runtime.supervisor import Ending
from p2pfl.vertical.alignment import no_overlap
from p2pfl.vertical.holding import Holding, read_holding, read_new
from p2pfl.vertical.parts import Part, read_parts, write_part
from p2pfl.vertical.party import Party, leader_of

MAX_PARTIES = 16
_TASKS = {"linear": "regression", "logistic": "classification", "transfer": "classification"}


class VerticalPlan(Plan):
    def __init__(
        self, experiment: Experiment, names: list[str], files: dict[int, tuple[str, str | None]]
    ) -> None:
        """`files` has the training and test file of each party that runs on this machine."""
        _check_settings(experiment, len(names))
        self._names = names
        self._trained = _trained_parts(experiment, len(names), list(files))
        self.holdings = {party: self._read(experiment, party, *paths) for party, paths in files.items()}
        if len(files) == len(names):
            self._refuse_early(experiment)
        rows = [len(self.holdings[party].ids) if party in files else 1 for party in range(len(names))]
        experiment = experiment.model_copy(update={"nodes": len(names)})
        super().__init__(experiment, nx.complete_graph(len(names)), rows)

    def learner(self, node: int, compute: Any) -> Party:
        return Party(self.experiment, self._names, self.holdings[node], self._trained.get(node))

    def protocol(self, actor: Actor, learner: Party, start: Start, absent: tuple[int, ...]) -> Party:
        return learner.join(actor, start)

    @functools.cached_property
    def fingerprint(self) -> int:
        parts = []
        for own in self.holdings.values():
            labels = b"" if own.y is None else own.y.tobytes()
            parts += ["\n".join(own.ids).encode(), own.values.tobytes(), labels]
        return checksum(parts)

    @property
    def model_bytes(self) -> int:
        """States and messages grow with the shared rows, which no party has fewer of, and not with a model.

        A message may be many times this size. A larger figure would keep a small run from saving each round.
        """
        settings, rows = self.experiment.model, max(len(own.ids) for own in self.holdings.values())
        return 2**23 + rows * (settings.key_bits // 8 + settings.clusters)

    def resume(self) -> None:
        """Any fault that takes a party away ends the run, so its schedule would only end this one too."""
        self.schedule = Schedule()

    def conclude(self, folder: Path, endings: dict[int, Ending], last: Row) -> tuple[dict[int, Part], Row]:
        if missing := self.holdings.keys() - endings.keys():
            raise RunFailed(f"{self._names[min(missing)]} was lost at the very end; go on with --resume")
        figures: Row = {"survivors": self.size, "contributors": self.size, "components": 1}
        for ending in endings.values():
            figures |= ending.metrics
        notes = [
            f"{self._names[party]}: {note}"
            for party, own in self.holdings.items()
            for note in own.schema.notes
        ]
        notes.insert(0, f"The parties share {figures['shared_rows']:,} rows.")
        if self._trained:
            return self._trained, figures | {"notes": notes + self._write_predictions(folder, endings)}
        for party in self.holdings:
            write_part(folder, endings[party].personal)
        parts, settings = read_parts(folder), self.experiment.model
        if settings.name == "kmeans":
            centroids = np.hstack([part["centroids"] for part in parts.values()])
            write_model(folder / "model.safetensors", safetensors.numpy.save, {"centroids": centroids})
        elif settings.key_bits < 2048:
            notes.append(f"Keys of {settings.key_bits} bits can be broken; use them only for trials.")
        if figures.get("gradient_left", 0) > 1e-3:
            notes.append("The weights had not converged; raise `rounds`.")
        return parts, figures | {"notes": notes}

    def restore(self, folder: Path) -> dict[int, Part]:
        return read_parts(folder)

    def _read(self, experiment: Experiment, party: int, path: str, test: str | None) -> Holding:
        data, name = experiment.data, experiment.model.name
        if self._trained:
            return read_new(path, Schema.model_validate(self._trained[party]["schema"]), data)
        own = read_holding(path, test, data.model_copy(update={"task": data.task or _TASKS.get(name)}))
        if own.y is not None and _TASKS.get(name) == "classification" and own.schema.outputs != 2:
            raise BadInput(f"{name} needs two classes, and {path} has {own.schema.outputs}; use secureboost")
        return own

    def _refuse_early(self, experiment: Experiment) -> None:
        """What the parties would find out together, but only after starting and blinding their ids."""
        if not self._trained:
            leader_of(experiment, self._names, [own.y is not None for own in self.holdings.values()])
        if not set.intersection(*(set(own.ids) for own in self.holdings.values())):
            raise no_overlap(self._names)

    def _write_predictions(self, folder: Path, endings: dict[int, Ending]) -> list[str]:
        from p2pfl.vertical.predict import predictions

        for party, ending in endings.items():
            if found := ending.personal:
                ids = {str(self.experiment.data.id): list(found["ids"])}
                part = self._trained[party]
                with (folder / "predictions.csv").open("w", encoding="utf-8", newline="") as file:
                    predictions(
                        part, ids, found["outputs"], part["schema"]["task"] == "classification"
                    ).write(file)
                return ["Their predictions are in predictions.csv."]
        return ["Only the party with the labels gets the predictions."]


def vertical_plan(experiment: Experiment) -> VerticalPlan:
    data = experiment.data
    sources = _files("data.source", data.source)
    tests = [None] * len(sources) if data.test is None else _files("data.test", data.test)
    if len(tests) != len(sources):
        raise BadInput(f"data.test names {len(tests)} files, but there are {len(sources)} parties")
    names = [f"node {party} ({Path(path).name})" for party, path in enumerate(sources)]
    return VerticalPlan(experiment, names, dict(enumerate(zip(sources, tests, strict=True))))


def _files(key: str, value: Any) -> list[Any]:
    if not isinstance(value, list) or not all(isinstance(path, str) for path in value):
        raise BadInput(
            f"{key}: a vertical run needs a list of tables, one a party; `p2pfl split` makes them from one"
        )
    return value


def _check_settings(experiment: Experiment, parties: int) -> None:
    settings, task = experiment.model, experiment.data.task
    if experiment.nodes not in (None, parties):
        raise BadInput(f"nodes is {experiment.nodes}, but there are files for {parties}; leave `nodes` out")
    if not 2 <= parties <= MAX_PARTIES:
        raise BadInput(f"a vertical run has 2 to {MAX_PARTIES} parties, not {parties}")
    if settings.name == "transfer" and parties > 2:
        raise BadInput(f"transfer is between two parties, not {parties}")
    if settings.name == "kmeans" and parties == 2 and not settings.reveal_distances:
        raise BadInput(
            "in k-means between two parties the first learns the second's part of every distance; "
            "add a third party, or allow it with model.reveal_distances = true"
        )
    if task and _TASKS.get(settings.name, task) != task:
        raise BadInput(
            f"data.task is {task}, but a vertical {settings.name} model does {_TASKS[settings.name]}"
        )


def _trained_parts(experiment: Experiment, parties: int, here: list[int]) -> dict[int, Part]:
    folder, name = experiment.model.trained, experiment.model.name
    if folder is None:
        return {}
    if name == "transfer":
        raise BadInput("after transfer the party without labels predicts by itself; use `p2pfl predict`")
    parts = read_parts(Path(folder))
    for party in here:
        if party not in parts:
            raise BadInput(
                f"{folder} holds no part for node {party}; keep the parties in their order of training"
            )
        if (found := (parts[party]["model"], parts[party]["parties"])) != (name, parties):
            raise BadInput(f"{folder} holds {found[0]} for {found[1]} parties, not {name} for {parties}")
    return parts

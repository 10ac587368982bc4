"""The plan of a k-means or MOCHA run."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from gossip.learner import Array, Learner
from p2pfl.config.experiment import Experiment
from p2pfl.errors import BadInput
from p2pfl.horizontal.kmeans import KMeans
from p2pfl.horizontal.mocha import Mocha
from p2pfl.horizontal.shards import blocks
from p2pfl.learning.jobs import Train
from p2pfl.learning.turn import Compute
from p2pfl.report.folder import write_model
from p2pfl.report.table import Row
from p2pfl.runtime import outcome
from p2pfl.runtime.dealing import deal
from p2pfl.runtime.plan import Plan
from p2pfl.runtime.storage import checksum
from p2pfl.runtime.supervisor import Ending


class _Engine:
    """Training is a `Train` job, to which the drivers give a duration and a straggler's delay."""

    trainer = "numpy"

    def __init__(self, model: KMeans | Mocha) -> None:
        self._model = model

    def stream(self, jobs: Sequence[Any]) -> list[Any]:
        return [self._model.train(job) if isinstance(job, Train) else job() for job in jobs]


class HorizontalPlan(Plan):
    def __init__(self, experiment: Experiment) -> None:
        if experiment.algorithm.name != "fedavg":
            raise BadInput(f"{experiment.model.name} is an algorithm of its own; leave algorithm.name out")
        experiment, graph, self.data = deal(experiment)
        self.model = (KMeans if experiment.model.name == "kmeans" else Mocha)(experiment, self.data)
        self.engine = _Engine(self.model)
        super().__init__(experiment, graph, [len(shard) for shard in self.data.train.shards])

    def learner(self, node: int, compute: Compute) -> Learner:
        return self.model.learner(node, compute)

    @functools.cached_property
    def fingerprint(self) -> int:
        train = self.data.train
        parts = [np.array(sorted(self.graph.edges)), np.array(self.rows), *train.shards]
        parts += next(blocks(train.rows, np.arange(len(train.rows))))
        return checksum(part.tobytes() for part in parts)

    @property
    def model_bytes(self) -> int:
        return sum(array.nbytes for array in self.model.initial.values())

    def conclude(self, folder: Path, endings: dict[int, Ending], last: Row) -> tuple[dict[str, Array], Row]:
        final, figures = outcome.gathered(folder, self, self.data, endings)
        metrics = {node: ending.metrics for node, ending in sorted(endings.items()) if ending.metrics}
        tensors, scores = self.model.outcome(final.model, metrics)
        tensors = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
        write_model(folder / "model.safetensors", safetensors.numpy.save, tensors)
        return tensors, figures | scores

    def restore(self, folder: Path) -> dict[str, Array]:
        return safetensors.numpy.load_file(folder / "model.safetensors")

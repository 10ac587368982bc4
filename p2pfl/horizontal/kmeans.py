"""Horizontal k-means, as a weighted mean of arrays: so it runs under gossip, the aggregator and masks.

The vector that travels holds each cluster's sum and count, both divided by the node's number of rows.
Their mean over nodes, weighted by rows, gives exactly the centroids of Lloyd's step on pooled data.
"""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from gossip.learner import Array, State, Update
from p2pfl.clusters import cluster_sums, davies_bouldin, squared_distances
from p2pfl.config.experiment import Experiment
from p2pfl.data.rows import FederatedData, Rows
from p2pfl.errors import BadInput
from p2pfl.horizontal.shards import blocks, flat
from p2pfl.learning.jobs import Train
from p2pfl.learning.turn import Compute
from p2pfl.report.table import Row

_NUDGE = 1e-8
"""Relative to the centroids, since rows come in any unit."""


class KMeans:
    """What all nodes share."""

    def __init__(self, experiment: Experiment, data: FederatedData) -> None:
        self.data = data
        count, given = experiment.model.clusters, experiment.model.centroids
        features = flat(data.train.rows.take(np.arange(0))[0]).shape[1]
        nudges = np.random.default_rng([experiment.seed, *b"centroids"]).normal(size=(count, features))
        self._nudges = nudges / np.linalg.norm(nudges, axis=1, keepdims=True)
        moments = np.zeros((count, features + 1))
        if given is not None:
            if len(given[0]) != features:
                raise BadInput(f"model.centroids has {len(given[0])} columns, but a row has {features}")
            moments = np.column_stack([given, np.ones(count)]) / count
        self.initial: State = {"model": moments.ravel()}

    def learner(self, node: int, compute: Compute) -> KMeansLearner:
        return KMeansLearner(self, node, compute)

    def centroids(self, model: Array) -> Array:
        """An empty cluster starts again beside the largest, and so splits it.

        That is also how a run begins, with every cluster empty, so no node's row is ever a centroid.
        """
        moments = model.reshape(len(self._nudges), -1)
        used = moments[:, -1] > 0
        means = moments[:, :-1] / np.where(used, moments[:, -1], 1)[:, None]
        beside_largest = means[moments[:, -1].argmax()] + self._nudges * (_NUDGE * np.abs(means).max() or 1)
        return np.where(used[:, None], means, beside_largest)

    def train(self, job: Train) -> tuple[Array, float]:
        """A node's vector, and its rows' mean squared distance before the step."""
        return self._moments(job.model, self.data.train.rows, self.data.train.shards[job.node])

    def loss(self, model: Array, index: Array) -> float:
        return self._moments(model, self.data.test.rows, index)[1]

    def outcome(self, model: Array, metrics: dict[int, Row]) -> tuple[dict[str, Array], Row]:
        """The tensors to save, and the figures over the rows of the nodes that reported `metrics`."""
        train, test = self.data.train, self.data.test
        figures = {"inertia": sum(each["inertia"] for each in metrics.values())}
        if not len(test.rows):  # a launcher whose hosts have the rows
            return {"centroids": self.centroids(model)}, figures
        figures["loss"] = self.loss(model, np.arange(len(test.rows)))
        # Of a shard on another machine only the length is real: it repeats one entry.
        if here := [train.shards[node] for node in metrics if train.shards[node].strides[0]]:
            index = np.concatenate(here)
            means, offsets, clusters = self.centroids(self._moments(model, train.rows, index)[0]), [], []
            for x, nearest, _ in self._assigned(model, train.rows, index):
                offsets.append(np.square(x - means[nearest]).sum(axis=1))
                clusters.append(nearest)
            gaps = squared_distances(means, means)
            figures |= davies_bouldin(np.concatenate(clusters), np.concatenate(offsets), gaps)
        return {"centroids": self.centroids(model)}, figures

    def _assigned(self, model: Array, rows: Rows, index: Array) -> Iterator[tuple[Array, Array, Array]]:
        centroids = self.centroids(model)
        for x, _ in blocks(rows, index):
            distances = squared_distances(x, centroids)
            yield x, distances.argmin(axis=1), distances.min(axis=1)

    def _moments(self, model: Array, rows: Rows, index: Array) -> tuple[Array, float]:
        moments, inertia = np.zeros(len(model)), 0.0
        for x, nearest, distances in self._assigned(model, rows, index):
            moments += np.column_stack(cluster_sums(x, nearest, len(self._nudges))).ravel()
            inertia += distances.sum()
        return moments / len(index), float(inertia / len(index))


class KMeansLearner:
    """Implements `gossip.learner.Learner`."""

    personal = None

    def __init__(self, shared: KMeans, node: int, compute: Compute) -> None:
        self._shared, self._node = shared, node
        self._compute: Any = compute
        self._metrics: dict[str, float] = {}
        self.rows = len(shared.data.train.shards[node])
        self.memory: dict[str, Any] = {}

    def initial(self) -> State:
        return self._shared.initial

    async def train(self, round: int, state: State) -> Update:
        model, self._metrics["train_loss"] = await self._compute(self._job(round, state["model"]))
        return {"model": model}

    def settle(self, counted: bool) -> None:
        """Nothing is remembered between rounds."""

    async def combine(
        self, round: int, state: State, updates: list[Update], weights: list[float], share: float = 1.0
    ) -> State | None:
        model = sum(weight * update["model"] for update, weight in zip(updates, weights, strict=True))
        return {"model": model} if np.isfinite(model).all() else None

    async def measure(self, round: int, state: State) -> dict[str, float]:
        metrics, self._metrics = self._metrics, {}
        if len(index := self._shared.data.test.shards[self._node]):
            metrics["loss"] = await self._compute(functools.partial(self._shared.loss, state["model"], index))
        return metrics

    def converged(self, state: State) -> bool:
        return False

    def result(self, state: State) -> Array:
        return state["model"]

    async def conclude(self, model: Array) -> dict[str, float]:
        if not self.rows:
            return {}
        _, loss = await self._compute(functools.partial(self._shared.train, self._job(0, model)))
        return {"inertia": loss * self.rows}

    def _job(self, round: int, model: Array) -> Train:
        return Train(self._node, round, model, lr=0, epochs=1, batch_size=self.rows)

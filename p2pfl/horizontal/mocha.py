"""MOCHA (Smith et al., 2017): a linear model for each node, pulled together as far as the nodes are related.

    minimise  Σ_nodes Σ_rows loss(w_t·x, y) + ½ l2 ‖W‖² + ½ coupling · tr(Wᵀ Ω⁻¹ W)

over the weights W, a row a node, and the nodes' covariance Ω, whose trace is the number of nodes. The
loss is the squared hinge, each class against the rest, or the squared error. Each node keeps a dual
variable for each of its rows and sends v = Xᵀα. Then W = K V, with K = (l2 + coupling · Ω⁻¹)⁻¹.

Any progress on a node's subproblem is progress on the whole. So a slow node may make fewer passes, and
one that misses a round just leaves its v as it was.
"""

import functools
from typing import Any

import numpy as np

from gossip.learner import Array, State, Update
from p2pfl.config.experiment import Experiment
from p2pfl.data.rows import FederatedData, Split
from p2pfl.errors import BadInput
from p2pfl.horizontal.shards import blocks, flat
from p2pfl.learning.jobs import Train
from p2pfl.learning.objective import auc
from p2pfl.learning.turn import Compute
from p2pfl.report.records import spread
from p2pfl.report.table import Row

MAX_NODES = 2000
_RELATE_EVERY = 2
_SMOOTHING = 1e-4
"""Keeps Ω invertible, so that no direction between nodes is closed for good."""


class Mocha:
    """What all nodes share."""

    def __init__(self, experiment: Experiment, data: FederatedData) -> None:
        self.experiment, self.data = experiment, data
        nodes = len(data.train.shards)
        x, y = data.train.rows.take(np.arange(0))
        if nodes > MAX_NODES:
            raise BadInput(f"mocha relates every pair of nodes, and takes at most {MAX_NODES:,} of them")
        if data.task == "classification" and y.ndim > 1:
            raise BadInput("mocha needs one label a row")
        self.classifies = data.task == "classification"
        outputs = 1 if self.classifies and data.outputs == 2 else data.outputs
        self.shape = (nodes, flat(x).shape[1] + 1, outputs)
        self.initial = self.state(np.zeros(self.shape), self.kernel(np.eye(nodes)))

    def learner(self, node: int, compute: Compute) -> MochaLearner:
        return MochaLearner(self, node, compute)

    def state(self, sums: Array, kernel: Array) -> State:
        return {"model": np.tensordot(kernel, sums, 1).ravel(), "sums": sums, "kernel": kernel}

    def kernel(self, covariance: Array) -> Array:
        settings = self.experiment.model
        return np.linalg.solve(
            settings.l2 * covariance + settings.coupling * np.eye(len(covariance)), covariance
        )

    def covariance(self, model: Array) -> Array:
        """The best Ω for these weights: the root of W Wᵀ, scaled."""
        weights = model.reshape(self.shape[0], -1)
        squares, directions = np.linalg.eigh(weights @ weights.T)
        roots = np.sqrt(squares.clip(0) + (_SMOOTHING * squares.mean() or 1))
        return (directions * (roots / roots.mean())) @ directions.T

    def combine(self, round: int, state: State, updates: list[Update]) -> State | None:
        sums = state["sums"].copy()
        for update in updates:
            sums[update["node"]] = update["sum"]
        if not np.isfinite(sums).all():
            return None
        state = self.state(sums, state["kernel"])
        # Weights jump when Ω changes, so the last rounds are left for them to settle.
        if round % _RELATE_EVERY == 0 and round + _RELATE_EVERY <= self.experiment.rounds:
            state = self.state(sums, self.kernel(self.covariance(state["model"])))
        return state

    def train(self, job: Train) -> tuple[Array, Array]:
        """Dual coordinate ascent on the node's subproblem. Gives its new α and v."""
        assert job.optimizer_state
        given, (x, targets) = job.optimizer_state, self._examples(self.data.train, job.node)
        duals = np.array(given["duals"]) if "duals" in given else np.zeros_like(targets)
        # The paper's σ′ K_tt: a bound on the curvature that holds however all the other nodes move.
        curvature = np.abs(given["kernel"]).sum()
        weights = job.model + curvature * (x.T @ duals - given["sum"])
        steps = 1 / (1 + curvature * np.einsum("ij,ij->i", x, x))
        rng = np.random.default_rng([self.experiment.seed, job.node, job.round])
        for _ in range(job.epochs):
            for row in rng.permutation(len(x)).tolist():
                old, target = duals[row], targets[row]
                new = old + steps[row] * (target - x[row] @ weights - old)
                if self.classifies:
                    new *= new * target > 0
                weights += x[row, :, None] * (curvature * (new - old))
                duals[row] = new
        return duals, x.T @ duals

    def scores(self, model: Array, node: int) -> dict[str, float]:
        """Of a node's own model on its own test rows."""
        if not len(self.data.test.shards[node]):
            return {}
        x, targets = self._examples(self.data.test, node)
        outputs = x @ model.reshape(self.shape)[node]
        if not self.classifies:
            errors = (outputs - targets) * self.data.label_scale[1]
            return {"loss": float(np.mean(errors**2)), "mae": float(np.abs(errors).mean())}
        found = {"loss": float(np.square((1 - outputs * targets).clip(0)).sum(axis=1).mean() / 2)}
        found["accuracy"] = float((classes(outputs) == classes(targets)).mean())
        if outputs.shape[1] == 1 and targets.min() < targets.max():
            found["auc"] = auc(outputs[:, 0], targets[:, 0] > 0)
        return found

    def outcome(self, model: Array, metrics: dict[int, Row]) -> tuple[dict[str, Array], Row]:
        weights = model.reshape(self.shape)
        tensors = {"weights": weights[:, :-1], "bias": weights[:, -1], "covariance": self.covariance(model)}
        return tensors, spread(list(metrics.values()))

    def _examples(self, split: Split, node: int) -> tuple[Array, Array]:
        """Inputs with a last column of ones, and targets that are ±1 for classes."""
        x, y = map(np.concatenate, zip(*blocks(split.rows, split.shards[node]), strict=True))
        if self.classifies:
            y = (2 * np.eye(self.data.outputs)[y] - 1)[:, -self.shape[2] :]
        return np.column_stack([x, np.ones(len(x))]), y.reshape(len(x), -1).astype(np.float64)


def classes(outputs: Array) -> Array:
    return outputs.argmax(axis=1) if outputs.shape[1] > 1 else (outputs[:, 0] > 0).astype(int)


class MochaLearner:
    """Implements `gossip.learner.Learner`."""

    personal = None

    def __init__(self, shared: Mocha, node: int, compute: Compute) -> None:
        self._shared, self._node = shared, node
        self._compute: Any = compute
        self._unsettled: dict[str, Any] = {}
        self.rows = len(shared.data.train.shards[node])
        self.memory: dict[str, Any] = {}

    def initial(self) -> State:
        return self._shared.initial

    async def train(self, round: int, state: State) -> Update:
        node, epochs = self._node, np.atleast_1d(self._shared.experiment.train.epochs)
        weights = state["model"].reshape(self._shared.shape)[node]
        given = self.memory | {"kernel": state["kernel"][node], "sum": state["sums"][node]}
        job = Train(node, round, weights, 0, int(epochs[node % len(epochs)]), 1, optimizer_state=given)
        self._unsettled["duals"], total = await self._compute(job)
        return {"node": node, "sum": total}

    def settle(self, counted: bool) -> None:
        if counted:
            self.memory = self.memory | self._unsettled

    async def combine(
        self, round: int, state: State, updates: list[Update], weights: list[float], share: float = 1.0
    ) -> State | None:
        return await self._compute(functools.partial(self._shared.combine, round, state, updates))

    async def measure(self, round: int, state: State) -> dict[str, float]:
        return await self.conclude(state["model"])

    def converged(self, state: State) -> bool:
        return False

    def result(self, state: State) -> Array:
        return state["model"]

    async def conclude(self, model: Array) -> dict[str, float]:
        return await self._compute(functools.partial(self._shared.scores, model, self._node))

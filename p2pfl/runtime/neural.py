"""The plan of a run that trains a neural network."""

import contextlib
import functools
from collections.abc import Container, Iterator
from pathlib import Path

import networkx as nx
import numpy as np
import safetensors.torch
from torch import nn

from p2pfl.config.experiment import Experiment
from p2pfl.learning.attacks.adversary import Adversary
from p2pfl.learning.attacks.defences import RobustRule
from p2pfl.learning.course import Course
from p2pfl.learning.engine import Engine
from p2pfl.learning.learner import NodeLearner
from p2pfl.learning.turn import Compute
from p2pfl.report.table import Row
from p2pfl.runtime import outcome
from p2pfl.runtime.dealing import deal
from p2pfl.runtime.plan import Plan
from p2pfl.runtime.storage import checksum
from p2pfl.runtime.supervisor import Ending
from p2pfl.runtime.variants import gossip_variant


class NeuralPlan(Plan):
    engine: Engine

    def __init__(
        self, experiment: Experiment, graph: nx.Graph, course: Course, adversary: Adversary | None
    ) -> None:
        super().__init__(experiment, graph, [len(shard) for shard in course.data.train.shards])
        self.course = course
        self.data = course.data
        self.engine = course.engine
        self.adversary = adversary
        self.gossip = gossip_variant(
            experiment, course.algorithm, self.overlay.schedule, course.sharing.buffers
        )

    def learner(self, node: int, compute: Compute) -> NodeLearner:
        if self.adversary:
            return self.adversary.learner(self.course, node, compute)
        return self.course.learner(node, compute)

    @functools.cached_property
    def fingerprint(self) -> int:
        """Changes with the model, the graph, the partition or the labels, which settings alone do not fix."""
        train = self.data.train
        labels = getattr(train.rows, "y", None)
        # The model's layout, not its first weights: another torch may draw those differently.
        layout = np.frombuffer(repr(self.engine.spans).encode(), np.uint8)
        parts = [layout, np.array(sorted(self.graph.edges)), np.array(self.rows), *train.shards]
        if labels is not None:
            parts.append(labels.double().numpy())
        return checksum(part.tobytes() for part in parts)

    @property
    def model_bytes(self) -> int:
        return self.engine.initial.nbytes

    def conclude(self, folder: Path, endings: dict[int, Ending], last: Row) -> tuple[nn.Module, Row]:
        return outcome.conclude(folder, self, endings, last)

    def restore(self, folder: Path) -> nn.Module:
        module = self.engine.module(self.engine.initial)
        module.load_state_dict(safetensors.torch.load_file(folder / "model.safetensors"))
        return module

    def prepare(self) -> None:
        self.engine.prepare(self.course.first_jobs())

    def evaluate_without(self, down: Container[int]) -> None:
        self.course.evaluate_without(down)


@contextlib.contextmanager
def neural_plan(experiment: Experiment, workers: int | None) -> Iterator[NeuralPlan]:
    experiment, graph, data = deal(experiment)
    protocol = experiment.protocol
    train = experiment.train.model_copy(update={"workers": workers})
    adversary = Adversary(experiment, data) if experiment.attack.on else None
    data = adversary.data if adversary else data
    with Engine(experiment.model, train, data, experiment.seed) as engine:
        course = Course(
            train, experiment.algorithm, engine, data, experiment.rounds, experiment.seed, protocol.name
        )
        if adversary:
            course.never_evaluate(adversary.attackers)
        if experiment.defence.name != "none":
            course.defend(RobustRule(experiment.defence, protocol.name == "aggregator"))
        plan = NeuralPlan(experiment, graph, course, adversary)
        course.protect(experiment, plan.protection, plan.cohort)
        yield plan

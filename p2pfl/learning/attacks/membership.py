"""Membership inference by a threshold on the loss (Yeom et al. 2018).

It is the simplest attack, so what it finds is a floor: one near chance does not prove privacy.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from gossip.learner import Array
from p2pfl import streams
from p2pfl.data.rows import Index, Rows
from p2pfl.learning.engine import Engine
from p2pfl.learning.heap import joined
from p2pfl.learning.objective import Objective, auc, predict
from p2pfl.learning.problem import CPU

_ROWS_AT_ONCE = 256


def membership_auc(engine: Engine, model: Array, members: Index, most: int) -> float | None:
    """The chance that a training row has a lower loss than a test row, from `most` rows of each.

    Only rows of the same class are compared: else a node with few classes would seem to give its rows away
    when it only gives away its classes. None if there are no such pairs.
    """
    problem = engine.problem
    data, rng = problem.data, np.random.default_rng([problem.seed, int.from_bytes(b"seen")])
    if not len(members) or not len(data.test.rows):
        return None
    with streams.globals_kept(CPU), torch.no_grad():
        streams.seed_globals(streams.stream_seed(problem.seed, "membership"), CPU)
        module = engine.module(model)
        inside = _losses(engine, module, data.train.rows, rng.permutation(members)[:most])
        outside = _losses(engine, module, data.test.rows, rng.permutation(len(data.test.rows))[:most])
    losses, classes = np.concatenate([inside, outside]).T
    is_member = np.arange(len(losses)) < len(inside)
    groups = [classes == label for label in np.intersect1d(inside[:, 1], outside[:, 1])]
    if not groups:
        return None
    scores = [auc(-losses[group], is_member[group]) for group in groups]
    return float(np.average(scores, weights=[is_member[group].sum() for group in groups]))


def _losses(engine: Engine, module: torch.nn.Module, rows: Rows, index: Index) -> Array:
    """A loss and a class for each row. Without one class a row, all are of class 0."""
    problem = engine.problem

    def judged(piece: Index) -> Tensor:
        inputs, labels = problem.batch(rows, piece)
        output = predict(module, inputs)
        has_class = problem.data.task == "classification" and labels.numel() == len(labels)
        classes = labels.flatten().numpy() if has_class else np.zeros(len(labels))
        return torch.from_numpy(np.column_stack([_row_losses(problem.objective, output, labels), classes]))

    return joined(map(judged, np.array_split(index, -(-len(index) // _ROWS_AT_ONCE)))).numpy()


def _row_losses(objective: Objective, output: Any, labels: Tensor) -> Array:
    if objective.user_loss is None:
        # In float32, the loss of every confident row is exactly 0.
        return torch.vmap(objective.loss)(output.double()[:, None], labels[:, None]).numpy()

    def loss(i: int) -> float:
        row = pytree.tree_map_only(Tensor, lambda part: part[i : i + 1], output)
        return float(objective.loss(row, labels[i : i + 1]))

    return np.array([loss(i) for i in range(len(labels))])

"""A module, its data and its objective, checked to fit each other."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from p2pfl import streams, usercode
from p2pfl.config.model import BUILT_IN, Model
from p2pfl.config.train import Train
from p2pfl.data.rows import FederatedData, Index, Rows
from p2pfl.errors import BadInput
from p2pfl.learning import jobs, models
from p2pfl.learning.layout import Layout
from p2pfl.learning.objective import Objective, kind_of, predict, without_broadcasting

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Problem:
    module: nn.Module
    """Never run or changed: trainers work on copies."""
    layout: Layout
    objective: Objective
    data: FederatedData
    settings: Train
    seed: int
    input_dtype: torch.dtype | None
    """Set for the built-in models, which take integer columns as numbers rather than as tokens."""

    def copy(self) -> nn.Module:
        """A module to work on. It shares the frozen weights, which may be most of a pretrained model."""
        frozen = tuple(weight for weight in self.module.parameters() if not weight.requires_grad)
        return models.duplicate(self.module, frozen if self.settings.device == "cpu" else ())

    def batch(self, rows: Rows, index: Index, device: torch.device = CPU) -> tuple[Any, Tensor]:
        inputs, labels = rows.take(index)
        return _cast(inputs, self.layout.input_dtype, self.input_dtype is not None, device), labels.to(device)

    def visits(self, job: jobs.Train) -> Index:
        """The rows that a job trains on, in order."""
        rows = len(self.data.train.shards[job.node])
        count = job.visits(rows)
        # Unshuffled steps go on where the last round's stopped, or later rows would never be seen.
        first = 0 if self.settings.shuffle or not rows else (job.round - 1) * count % rows
        epochs = range(math.ceil((first + count) / rows) if rows else 1)
        return np.concatenate([self.order(job, epoch) for epoch in epochs])[first : first + count]

    def order(self, job: jobs.Train, epoch: int) -> Index:
        """The rows that a job visits in one epoch."""
        shard = self.data.train.shards[job.node]
        if not self.settings.shuffle:
            return shard
        return shard[streams.row_order(self.seed, job.node, job.round, epoch, len(shard))]


def pose(model: Model, settings: Train, data: FederatedData, seed: int) -> Problem:
    with streams.globals_kept(CPU), torch.enable_grad():
        streams.seed_globals(streams.stream_seed(seed, "sample"), CPU)
        try:
            inputs, labels = data.train.rows.take(np.arange(3) % len(data.train.rows))
        except Exception as error:
            raise BadInput(f"data.source: a batch could not be read: {usercode.describe(error)}") from error
        streams.seed_globals(streams.stream_seed(seed, "model"), CPU)
        module = models.build(model, inputs, data.outputs)
        built_in = model.name in BUILT_IN
        dtype = next((w.dtype for w in module.parameters() if w.is_floating_point()), torch.float32)
        inputs = _cast(inputs, dtype, built_in, CPU)
        if any(nn.parameter.is_lazy(tensor) for tensor in (*module.parameters(), *module.buffers())):
            with torch.no_grad():
                _output(module.eval(), inputs)
        layout = Layout(module)
        output = _output(models.duplicate(module, tuple(module.parameters())).train(), inputs)
        objective = _objective(settings, data, output, labels)
    return Problem(module, layout, objective, data, settings, seed, dtype if built_in else None)


def _cast(inputs: Any, dtype: torch.dtype, integers_too: bool, device: torch.device) -> Any:
    if isinstance(inputs, Tensor):
        return inputs.to(device, dtype if integers_too or inputs.is_floating_point() else inputs.dtype)
    if isinstance(inputs, dict):
        return {key: _cast(value, dtype, integers_too, device) for key, value in inputs.items()}
    if isinstance(inputs, tuple | list):
        return type(inputs)(_cast(value, dtype, integers_too, device) for value in inputs)
    return inputs


def _output(module: nn.Module, inputs: Any) -> Any:
    try:
        return predict(module, inputs)
    except Exception as error:
        rows = f"rows of shape {tuple(inputs.shape[1:])}" if isinstance(inputs, Tensor) else "these rows"
        raise BadInput(
            f"the model fails on {rows}: {usercode.describe(error)}{_reshaping_hint(module, inputs)}"
        ) from error


def _reshaping_hint(module: nn.Module, inputs: Any) -> str:
    if not isinstance(inputs, Tensor):
        return ""
    size = math.prod(inputs.shape[1:])
    side = math.isqrt(size)
    for shape in ([size], [1, *inputs.shape[1:]], [1, side, side]):
        try:
            module(inputs.reshape(len(inputs), *shape))
        except Exception:
            continue
        return f"; it would fit with data.shape = {shape}"
    return ""


def _objective(settings: Train, data: FederatedData, output: Any, labels: Tensor) -> Objective:
    kind = kind_of(output, labels, data.task, data.outputs)
    if kind == "opaque" and settings.loss is None:
        gives = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        needs = f"{data.outputs} {'classes' if data.task == 'classification' else 'targets'}"
        raise BadInput(
            f"the model gives {gives} for {len(labels)} rows, but the data's {needs} need shape "
            f"{(len(labels), data.outputs)}; change its last layer, or give train.loss"
        )

    def fitted(function: Any) -> Any:
        return (
            None
            if function is None
            else without_broadcasting(usercode.resolve(function), output, labels, kind)
        )

    objective = Objective(
        kind, fitted(settings.loss), {name: fitted(f) for name, f in settings.metrics.items()}
    )
    try:
        loss = objective.loss(output, labels)
    except Exception as error:
        raise BadInput(f"train.loss fails on the model's output: {usercode.describe(error)}") from error
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
        raise BadInput("train.loss must give one number, as a tensor computed from the model's weights")
    return objective

"""Judges a model on a node's shard or on a whole split."""

import contextlib

import numpy as np
import torch
from torch import nn

from p2pfl import streams, usercode
from p2pfl.errors import RunFailed
from p2pfl.learning import models
from p2pfl.learning.batched import matmul
from p2pfl.learning.heap import joined
from p2pfl.learning.jobs import Evaluate
from p2pfl.learning.objective import predict
from p2pfl.learning.problem import Problem

ROWS_AT_ONCE, IMAGES_AT_ONCE = 256, 64


class Evaluator:
    def __init__(self, problem: Problem, device: torch.device) -> None:
        self._problem, self._device = problem, device
        self._module = problem.copy().to(device).eval()
        self._rows_at_once = ROWS_AT_ONCE
        if device.type == "cpu" and any(isinstance(layer, nn.Conv2d) for layer in self._module.modules()):
            self._rows_at_once = IMAGES_AT_ONCE
            self._try_channels_last()

    def __call__(self, job: Evaluate) -> dict[str, float]:
        """Metrics see the whole set at once, as a median or an F1 score must."""
        problem = self._problem
        split = getattr(problem.data, job.split)
        if split is None:
            return {}
        index = np.arange(len(split.rows)) if job.node is None else split.shards[job.node]
        if not len(index):
            return {}
        problem.layout.write(job.model, self._module)
        streams.seed_globals(streams.stream_seed(problem.seed, job.node, job.split), self._device)
        try:
            # Even pieces leave no lone row, whose dimension a module's `squeeze()` would drop.
            pieces = np.array_split(index, -(-len(index) // self._rows_at_once))
            batches = (problem.batch(split.rows, rows, self._device) for rows in pieces)
            pair = joined((matmul.with_fast_products(predict, self._module, x), y) for x, y in batches)
            centre, unit = problem.data.label_scale
            if (centre, unit) != (0, 1) and problem.objective.kind == "regression":
                pair = [scaled.double() * unit + centre for scaled in pair]
            return problem.objective.metrics(*pair)
        except Exception as error:
            whose = "the" if job.node is None else f"node {job.node}'s"
            raise RunFailed(
                f"evaluation on {whose} {job.split} rows failed: {usercode.describe(error)}"
            ) from error

    def _try_channels_last(self) -> None:
        """Several times faster, but a module that flattens with `view` refuses it."""
        rows = self._problem.data.train.rows
        with contextlib.suppress(Exception):
            module = models.duplicate(self._module).to(memory_format=torch.channels_last)
            predict(module, self._problem.batch(rows, np.arange(2) % len(rows))[0])
            self._module = module

"""The plain loop's step: one node, through the module's own Python and autograd. It serves any module."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from p2pfl import streams
from p2pfl.learning.descent import Batch, Slopes
from p2pfl.learning.objective import predict
from p2pfl.learning.problem import Problem


class Reference:
    """A `descent.Differentiator`."""

    width = 1

    def __init__(self, problem: Problem, device: torch.device) -> None:
        self._problem, self._device = problem, device
        self.module = self._problem.copy().to(self._device).train()
        self.parameters = self._problem.layout.weights_of(self.module)
        self._owners = self._problem.layout.buffer_owners(self.module)
        self._bound: list[Tensor] | None = None

    def __call__(
        self,
        weights: list[Tensor],
        buffers: list[Tensor],
        batch: Batch,
        into: list[Tensor],
        scale: float | None,
    ) -> Slopes:
        self.bind(weights, buffers)
        streams.seed_globals(batch.seed(0), self._device)
        loss, gradients = self.backpropagate(*batch.load())
        for stack, buffer in zip(buffers, self.buffers(), strict=True):
            if stack.data_ptr() != buffer.data_ptr():
                stack.copy_(buffer)
        for stack, parameter in zip(weights, self.parameters, strict=True):
            # A module may constrain a weight by assigning to its `.data`.
            if stack.dtype == parameter.dtype and stack.data_ptr() != parameter.data_ptr():
                stack.copy_(parameter.detach())
                self._bound = None
        for target, gradient in zip(into, gradients, strict=True):
            if gradient is not None:
                deliver(target, scale, gradient.to_dense() if gradient.is_sparse else gradient)
        return Slopes(loss.detach().reshape(1), tuple(gradient is not None for gradient in gradients))

    def bind(self, weights: list[Tensor], buffers: list[Tensor]) -> None:
        """Points the module at the stacks' memory. Half-precision weights are rounded copies of it."""
        for parameter, stack in zip(self.parameters, weights, strict=True):
            if weights is not self._bound or stack.dtype != parameter.dtype:
                parameter.data = stack[0].to(parameter.dtype)
        self._bound = weights
        for buffer, stack in zip(self.buffers(), buffers, strict=True):
            buffer.data = stack[0]

    def buffers(self) -> list[Tensor]:
        """Looked up afresh, because a module may assign a new tensor to a buffer's name."""
        return [getattr(layer, name) for layer, name in self._owners]

    def backpropagate(self, inputs: Any, labels: Tensor) -> tuple[Tensor, tuple[Tensor | None, ...]]:
        with torch.enable_grad(), _LoneRow() if labels.shape[0] == 1 else contextlib.nullcontext():
            loss = self._problem.objective.loss(predict(self.module, inputs), labels)
            if not loss.requires_grad:
                return loss, (None,) * len(self.parameters)
            return loss, torch.autograd.grad(loss, self.parameters, allow_unused=True)


class _LoneRow(TorchFunctionMode):
    """BatchNorm refuses one value a channel, which has no spread. It is given the running statistics."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.batch_norm and args[0].numel() == args[0].shape[1]:
            row, mean, variance = args
            if mean is None:
                mean, variance = row.new_zeros(row.numel()), row.new_ones(row.numel())
            return func(row, mean, variance, **kwargs | {"training": False})
        return func(*args, **(kwargs or {}))


def deliver(target: Tensor, scale: float | None, gradient: Tensor) -> None:
    if scale is None:
        target.copy_(gradient)
    else:
        target.add_(gradient, alpha=scale)

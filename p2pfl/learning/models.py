"""Builds the module that the `[model]` table names."""

import copy
import itertools
import math
from typing import Any

import torch
from torch import nn

from p2pfl import usercode
from p2pfl.capacity import free_bytes
from p2pfl.config.model import BUILT_IN, Model
from p2pfl.errors import BadInput

WORKING_COPIES = 4


def build(model: Model, inputs: Any, outputs: int) -> nn.Module:
    """A module of our own on the CPU. `inputs` is one batch, to which the built-in models are fitted."""
    if model.name in BUILT_IN:
        if not isinstance(inputs, torch.Tensor):
            raise BadInput(f"model.name: {model.name} takes one tensor a row; these rows need your own model")
        shape = tuple(inputs.shape[1:])
        if model.name == "cnn":
            return _cnn(shape, outputs)
        return _mlp(shape, model.hidden if model.name == "mlp" else [], outputs)
    source = usercode.resolve(model.name)
    try:
        module = source if isinstance(source, nn.Module) else source()
        if isinstance(module, nn.Module) and not isinstance(module, torch.jit.ScriptModule):
            # A function's result is copied too: `lambda: net` must leave `net` alone.
            return duplicate(module).cpu()
    except Exception as error:
        raise BadInput(f"model.name: the model could not be built: {usercode.describe(error)}") from error
    if isinstance(module, torch.jit.ScriptModule):
        raise BadInput("model.name: TorchScript is not supported; give the module that it was made from")
    raise BadInput(f"model.name: expected an nn.Module, but got {type(module).__name__}")


def duplicate(module: nn.Module, sharing: tuple[torch.Tensor, ...] = ()) -> nn.Module:
    """A deep copy, except of the tensors in `sharing`."""
    memo: dict[int, Any] = {id(tensor): tensor for tensor in sharing}
    for layer in module.modules():
        # Weight norm and kept activations leave computed tensors behind, which deepcopy refuses.
        for value in vars(layer).values():
            if isinstance(value, torch.Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    twin = copy.deepcopy(module, memo)
    for weight, copied in zip(module.parameters(), twin.parameters(), strict=True):
        if copied is not weight:
            # deepcopy drops these, and with them a user's gradient clipping.
            for hook in (weight._backward_hooks or {}).values():
                copied.register_hook(hook)
    return twin


def _mlp(shape: tuple[int, ...], hidden: list[int], outputs: int) -> nn.Module:
    layers: list[nn.Module] = [] if len(shape) == 1 else [_flatten(shape)]
    widths = list(itertools.pairwise([math.prod(shape), *hidden, outputs]))
    size, free = 4 * sum(map(math.prod, widths)), free_bytes()
    if WORKING_COPIES * size > free:
        raise BadInput(
            f"model.hidden: a model of {size / 2**30:,.1f} GiB needs about {WORKING_COPIES} times that to "
            f"train, and {free / 2**30:,.1f} GiB of memory are free"
        )
    for width_in, width_out in widths:
        layers += [nn.Linear(width_in, width_out), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def _flatten(shape: tuple[int, ...]) -> nn.Module:
    return nn.Flatten() if shape else nn.Unflatten(0, (-1, 1))


def _cnn(shape: tuple[int, ...], outputs: int) -> nn.Module:
    if len(shape) == 1 and math.isqrt(shape[0]) ** 2 == shape[0]:
        image = (1, math.isqrt(shape[0]), math.isqrt(shape[0]))
        front = [nn.Unflatten(1, image)]
    elif len(shape) == 2:
        image, front = (1, shape[0], shape[1]), [nn.Unflatten(1, (1, shape[0]))]
    elif len(shape) == 3:
        image, front = shape, []
    else:
        raise BadInput(
            f"model.name: cnn needs images, but a row has shape {shape}; set data.shape = [C, H, W]"
        )
    channels, height, width = image
    if min(height, width) < 2 or width <= 4 < channels:
        raise BadInput(f"model.name: cnn needs images with channels first, but a row has shape {shape}")
    return nn.Sequential(
        *front,
        nn.Conv2d(channels, 32, 5, padding=2),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * (height // 2) * (width // 2), outputs),
    )

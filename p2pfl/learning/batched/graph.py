"""One node's training step as a list of calls that change nothing in place."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

_SAME_IN_TORCH = {
    "add",
    "sub",
    "mul",
    "div",
    "neg",
    "relu",
    "sigmoid",
    "tanh",
    "t",
    "transpose",
    "select",
    "cat",
}


@dataclass(eq=False)
class Value:
    """A tensor of the step, with the shape that it has for one node."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    constant: Tensor | None = None
    """Its content, if that is the same for every node and step."""
    borrowed: bool = False
    """Whether it is a view of a weight or a buffer, which the end of the step overwrites."""

    @property
    def numel(self) -> int:
        return torch.Size(self.shape).numel()

    @property
    def bytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def like(self) -> Value:
        return Value(self.shape, self.stride, self.dtype)


@dataclass(eq=False)
class Call:
    op: Any
    args: list[Any]
    outputs: list[Value | None]
    kwargs: dict[str, Any] = field(default_factory=dict)
    many: bool = False
    """Whether the op gives a sequence rather than a tensor."""
    random: bool = False

    @property
    def name(self) -> str:
        """The op's name without its overload."""
        return self.op.__name__.partition(".")[0]

    @property
    def inputs(self) -> list[Value]:
        return list(values_in([self.args, list(self.kwargs.values())]))

    @property
    def output(self) -> Value:
        assert self.outputs[0] is not None
        return self.outputs[0]

    @property
    def kernel(self) -> Any:
        """The quickest way to call the op: a function of `torch` saves a microsecond on `torch.ops`."""
        direct = self.name in _SAME_IN_TORCH and isinstance(self.args[0], Value | list)
        return getattr(torch, self.name) if direct else self.op.op

    @property
    def is_view(self) -> bool:
        return getattr(self.op, "is_view", False)

    @property
    def is_pointwise(self) -> bool:
        return torch.Tag.pointwise in getattr(self.op, "tags", ())

    def position(self, argument: str) -> int:
        return [a.name for a in self.op._schema.arguments].index(argument)


@dataclass
class Graph:
    weights: list[Value]
    buffers: list[Value]
    batch: list[Value]
    """The inputs and the labels."""
    calls: list[Call]
    loss: Value
    gradients: list[Value | None]
    new_buffers: list[Value]

    @property
    def results(self) -> list[Value]:
        return list(values_in([self.loss, self.gradients, self.new_buffers]))

    def readers(self) -> dict[Value, list[Call | None]]:
        """The calls that read each value; None stands for the end of the step."""
        found: dict[Value, list[Call | None]] = {}
        for call in [*self.calls, None]:
            for value in self.results if call is None else call.inputs:
                found.setdefault(value, []).append(call)
        return found

    def makers(self) -> dict[Value, Call]:
        return {value: call for call in self.calls for value in values_in(call.outputs)}

    def peak_bytes(self) -> int:
        """About the most memory that the step holds at one time."""
        readers = self.readers()
        origins: dict[Value, Value] = {}
        last: dict[Value, int] = {}
        changes = [0] * (len(self.calls) + 2)
        for i, call in enumerate(self.calls):
            last |= {origins.get(value, value): i for value in call.inputs}
            for value in values_in(call.outputs):
                if call.is_view:
                    origins[value] = origins.get(call.args[0], call.args[0])
                elif value in readers:
                    changes[i] += value.bytes
        last |= {origins.get(value, value): len(self.calls) for value in self.results}
        for value in self.makers().keys() & last.keys():
            changes[last[value] + 1] -= value.bytes
        return max(itertools.accumulate(changes)) + sum(value.bytes for value in (*self.weights, *self.batch))

    def prune(self) -> None:
        """Drops calls that nothing needs. Random ones stay, so that later draws are the plain loop's."""
        needed, kept = set(self.results), []
        for call in reversed(self.calls):
            if call.random or needed.intersection(call.outputs):
                needed.update(call.inputs)
                kept.append(call)
        self.calls = kept[::-1]


def values_in(nested: Any) -> Iterator[Value]:
    if isinstance(nested, Value):
        yield nested
    elif isinstance(nested, list | tuple):
        for item in nested:
            yield from values_in(item)

"""Records the ATen calls of one real forward and backward pass.

`make_fx` would do, but importing it takes longer than the default experiment does.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from p2pfl.learning.batched.graph import Call, Graph, Value, values_in
from p2pfl.learning.reference import Reference

aten = torch.ops.aten
MAX_BYTES = 256 << 20
"""A trace keeps every intermediate tensor alive, and a step this large gains nothing from one."""

_READS_VALUES = "it reads a tensor's values in Python"
_CHANGES_WEIGHTS = "it changes a weight or a constant as it runs"
_ESCAPES = {"numpy", "tolist", "__array__", "__dlpack__", "__repr__", "data_ptr", "register_hook"}
_SHAPE_ONLY = {f"{fill}_like" for fill in ("empty", "zeros", "ones", "full")} | {
    f"new_{fill}" for fill in ("empty", "empty_strided", "zeros", "ones", "full")
}


class Untraceable(Exception):
    """Says why, in a phrase about the model."""


def trace(reference: Reference, inputs: Tensor, labels: Tensor) -> Graph:
    """The step of `reference`'s module, with the weights and buffers that are bound to it."""
    recorder = _Recorder()
    weights = [recorder.admit(weight, borrowed=True, writable=False) for weight in reference.parameters]
    buffers = [recorder.admit(buffer, borrowed=True) for buffer in reference.buffers()]
    batch = [recorder.admit(inputs), recorder.admit(labels)]
    with _Escapes(recorder), recorder:
        loss, gradients = reference.backpropagate(inputs, labels)
    if recorder.refusal is not None:
        raise recorder.refusal
    find = recorder.find
    if find(reference.parameters) != weights:
        raise Untraceable(_CHANGES_WEIGHTS)
    graph = Graph(
        weights, buffers, batch, recorder.calls, find(loss), find(gradients), find(reference.buffers())
    )
    graph.prune()
    return graph


class _Escapes(TorchFunctionMode):
    """Notices the ways of reading a tensor that pass the dispatcher by."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _ESCAPES:
            self.recorder.refusal = Untraceable("it has hooks" if name == "register_hook" else _READS_VALUES)
        return func(*args, **(kwargs or {}))


class _Recorder(TorchDispatchMode):
    """Knows a tensor by its memory, so that aliases made by autograd are one value.

    A write in place is recorded as a new value. Other views of that memory are then forgotten, and
    reading one ends the trace: that is what lets later passes copy or lay out any tensor as they like.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.refusal: Untraceable | None = None
        self._views: dict[int, dict[Any, Value]] = {}
        self._writable: set[int] = set()
        self._foreign: set[int] = set()
        self._borrowed: set[int] = set()
        self._alive: list[Any] = []
        self._bytes = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch imports its compiler, only to switch it off."""
        return False

    def admit(self, tensor: Tensor, borrowed: bool = False, writable: bool = True) -> Value:
        memory, _ = _address(tensor)
        if borrowed:
            self._borrowed.add(memory)
        if writable:
            self._writable.add(memory)
        return self._define(tensor, None)

    def find(self, item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [self.find(part) for part in item]
        if not isinstance(item, Tensor):
            return item
        memory, view = _address(item)
        if view in self._views.get(memory, ()):
            return self._views[memory][view]
        if memory in self._views and memory not in self._foreign:
            raise Untraceable("it writes into part of a tensor")
        self._foreign.add(memory)
        return self._define(item, item.detach())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = []

        def run() -> Any:
            results.append(func(*args, **(kwargs or {})))
            return results[0]

        if self.refusal is None:
            try:
                self._record(func, args, kwargs or {}, run)
            except Untraceable as refusal:
                # Raised through the module, it might be caught there.
                self.refusal = refusal
        return results[0] if results else run()

    def _record(self, op: Any, args: Any, kwargs: dict[str, Any], run: Callable[[], Any]) -> None:
        omitted = [a.default_value for a in op._schema.arguments[len(args) :] if not a.kwarg_only]
        call = Call(op, self.find([*args, *omitted]), [], {k: self.find(v) for k, v in kwargs.items()})
        varies = any(value.constant is None for value in call.inputs) and call.name not in _SHAPE_ONLY
        if varies:
            _check_replayable(call)
        before = torch.get_rng_state() if torch.Tag.nondeterministic_seeded in op.tags else None
        result = run()
        if before is not None:
            on_cpu = all(not isinstance(t, Tensor) or t.is_cpu for t in (*args, result))
            call.random = not (on_cpu and before.equal(torch.get_rng_state()))
            if kwargs.get("generator") is not None:
                raise Untraceable("it draws from a generator of its own")
        call.many = isinstance(result, list | tuple)
        results, written = list(result) if call.many else [result], []
        if op is aten.native_batch_norm.default and args[3] is not None and args[5]:
            # This op updates the running statistics without declaring it.
            call.op, written = aten._native_batch_norm_legit_functional.default, list(args[3:5])
            results += written
        elif op._schema.is_mutable:
            call.op = op if call.random else _out_of_place(op)
            written = [] if torch.Tag.inplace_view in op.tags else [args[0]]
        for tensor in written:
            self._forget_views_of(tensor)
        call.outputs = [self._result(tensor, varies or call.random) for tensor in results]
        if (varies or call.random) and any(values_in(call.outputs)):
            self.calls.append(call)

    def _result(self, tensor: Any, varies: bool) -> Value | None:
        if not isinstance(tensor, Tensor):
            return None
        memory, view = _address(tensor)
        if view in self._views.get(memory, ()):
            return None
        if memory not in self._views:
            self._writable.add(memory)
            self._bytes += tensor.untyped_storage().nbytes()
            if self._bytes > MAX_BYTES:
                raise Untraceable("one step already fills a core")
        if varies:
            return self._define(tensor, None)
        return self._define(tensor, tensor.detach() if memory in self._foreign else tensor.detach().clone())

    def _define(self, tensor: Tensor, constant: Tensor | None) -> Value:
        memory, view = _address(tensor)
        value = Value(tuple(tensor.shape), tensor.stride(), tensor.dtype, constant, memory in self._borrowed)
        self._views.setdefault(memory, {})[view] = value
        self._alive.append(tensor.untyped_storage())
        return value

    def _forget_views_of(self, tensor: Tensor) -> None:
        memory, written = _address(tensor)
        if memory not in self._writable:
            raise Untraceable(_CHANGES_WEIGHTS)
        views = self._views[memory]
        del views[written]
        if views:
            marks = torch.zeros(tensor.untyped_storage().nbytes() // tensor.element_size(), dtype=torch.bool)
            marks.as_strided(*written[:3]).fill_(True)
            for view in [v for v in views if v[3] != tensor.dtype or marks.as_strided(*v[:3]).any()]:
                del views[view]


def _address(tensor: Tensor) -> tuple[int, Any]:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
        raise Untraceable("it uses tensors that are not plain and dense")
    return tensor.untyped_storage()._cdata, (
        tensor.shape,
        tensor.stride(),
        tensor.storage_offset(),
        tensor.dtype,
    )


def _check_replayable(call: Call) -> None:
    tags = call.op.tags
    indexed = call.name == "index" and all(i.dtype == torch.int64 for i in values_in(call.args[1]))
    if torch.Tag.data_dependent_output in tags or (torch.Tag.dynamic_output_shape in tags and not indexed):
        raise Untraceable("it branches on the data")
    if not all("Tensor" in str(returned.type) for returned in call.op._schema.returns):
        raise Untraceable(_READS_VALUES)
    if call.name.startswith("as_strided"):
        raise Untraceable("it works on a tensor's raw memory")


def _out_of_place(op: Any) -> Any:
    name, arguments = op.__name__.partition(".")[0], op._schema.arguments
    writes = [a.alias_info is not None and a.alias_info.is_write for a in arguments]
    family = getattr(aten, name.removesuffix("_"), None)
    if family is not None and name.endswith("_") and not any(writes[1:]) and op._schema.returns:
        for twin in (getattr(family, overload) for overload in family.overloads()):
            if [(a.name, a.type) for a in twin._schema.arguments] == [(a.name, a.type) for a in arguments]:
                return twin
    raise Untraceable(f"it calls {name}, which works in place")

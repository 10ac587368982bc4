"""Rows as a source gives them, before labels are encoded and rows are dealt to nodes."""

import functools
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset

from p2pfl.data.rows import Index
from p2pfl.errors import BadInput

Array = npt.NDArray[Any]


@dataclass(frozen=True)
class Owners:
    """Who the rows belong to: writers, the values of a group array, or the entries of a list."""

    names: list[Any]
    of_row: Index
    """Positions in `names`. An owner may have no rows."""
    are_nodes: bool = False
    """The user listed one source a node, so all of them take part."""

    @classmethod
    def listed(cls, sizes: list[int]) -> Owners:
        return cls(list(range(len(sizes))), np.repeat(np.arange(len(sizes)), sizes), are_nodes=True)

    @classmethod
    def named(cls, groups: Array) -> Owners:
        distinct, of_row = np.unique(groups, return_inverse=True)
        names = distinct.tolist()
        if groups.dtype.kind != "U":
            return cls(names, of_row)
        order = sorted(range(len(names)), key=lambda position: natural_order(names[position]))
        return cls([names[position] for position in order], np.argsort(order)[of_row])


@dataclass(frozen=True)
class Examples:
    name: str
    """What a message calls these rows."""
    x: Any
    """A tensor, a tuple or dict of tensors, or a Dataset whose items are read when they are needed."""
    y: Array
    owners: Owners | None = None

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, row: int) -> tuple[Any, Any]:
        """One item, so that rows in memory can be chained to lazy ones."""
        return each(lambda x: x[row], self.x), self.y[row]

    @property
    def lazy(self) -> bool:
        return isinstance(self.x, Dataset)

    def select(self, index: Index) -> Examples:
        chosen = torch.from_numpy(index)
        x = Subset(self.x, index.tolist()) if self.lazy else each(lambda x: x.index_select(0, chosen), self.x)
        owners = self.owners and replace(self.owners, of_row=self.owners.of_row[index])
        return Examples(self.name, x, self.y[index], owners)


@dataclass(frozen=True)
class Source:
    train: Examples
    test: Examples | None = None


def each(function: Callable[..., Any], *inputs: Any) -> Any:
    """Applies `function` to the corresponding tensors of inputs that may be tuples or dicts."""
    first = inputs[0]
    if isinstance(first, Mapping):
        return {key: each(function, *(one[key] for one in inputs)) for key in first}
    if isinstance(first, tuple):
        return tuple(each(function, *parts) for parts in zip(*inputs, strict=True))
    return function(*inputs)


def tensors(inputs: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    each(found.append, inputs)
    return found


def from_arrays(name: str, x: Any, y: Any, groups: Any = None) -> Examples:
    """Checked rows that share the memory of `x` wherever torch can."""
    inputs, labels = each(functools.partial(as_tensor, name), x), as_labels(name, y)
    if labels.ndim == 0:
        raise BadInput(f"{name}: y is a single value, not a label for each row; stack the rows into (x, y)")
    for tensor in tensors(inputs):
        if tensor.shape[:1] != labels.shape[:1]:
            raise BadInput(f"{name}: x has shape {tuple(tensor.shape)} but y has {len(labels)} rows")
        check_finite(name, tensor)
    if groups is None:
        return Examples(name, inputs, labels)
    groups = as_labels(name, groups, "the group array")
    if groups.shape != (len(labels),):
        raise BadInput(f"{name}: the group array has shape {groups.shape} but y has {len(labels)} rows")
    return Examples(name, inputs, labels, Owners.named(groups))


def as_tensor(name: str, values: Any) -> torch.Tensor:
    if isinstance(values, torch.Tensor):
        return values.detach().cpu().to_dense()
    array = _as_array(name, values, "x")
    if array.dtype.kind not in "biufc":
        raise BadInput(f"{name}: x must be an array of numbers, not of {array.dtype.name}; encode it first")
    # Torch can hardly compute with its wider unsigned types, and has only the native byte order.
    wide_unsigned = array.dtype.kind == "u" and array.itemsize > 1
    array = np.asarray(array, np.int64 if wide_unsigned else array.dtype.newbyteorder("="), order="C")
    if min(array.strides, default=0) < 0:
        array = array.copy()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # it is only read
        return torch.from_numpy(array)


def as_labels(name: str, values: Any, what: str = "y") -> Array:
    if isinstance(values, torch.Tensor):
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    array = _as_array(name, values, what)
    if array.dtype.kind == "S":
        array = np.char.decode(array, "utf-8", "replace")
    if array.dtype.kind not in "biufU":
        raise BadInput(f"{name}: {what} must hold only numbers or only text, with no missing values")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        row = np.argwhere(~np.isfinite(np.atleast_1d(array)))[0, 0]
        raise BadInput(f"{name}: {what} is NaN or infinite in row {row}; drop or fill such rows")
    return array


def _as_array(name: str, values: Any, what: str) -> Array:
    try:
        array = np.asarray(values.toarray() if hasattr(values, "toarray") else values)
        if array.dtype.kind in "OT" or (array.dtype.kind == "U" and isinstance(values, list)):
            array = np.array(values, dtype=object)
            # numpy would turn a NaN among strings into the class "nan".
            if len({isinstance(value, str) for value in array.flat}) < 2:
                array = np.array(array.tolist())
    except ValueError as error:
        raise BadInput(f"{name}: the rows of {what} differ in shape; pad them to one shape") from error
    return array


def check_finite(name: str, x: torch.Tensor) -> None:
    # The extremes show a NaN or an infinity without a mask as large as the data.
    if x.is_floating_point() and x.numel() and not all(end.isfinite() for end in torch.aminmax(x)):
        row = int(x.isfinite().reshape(len(x), -1).all(1).logical_not().nonzero()[0])
        raise BadInput(f"{name}: x is NaN or infinite in row {row}; drop or fill such rows")


def check_alike(first: Examples, other: Examples) -> None:
    if not (first.lazy or other.lazy):
        expected, found = (each(lambda x: list(x.shape[1:]), part.x) for part in (first, other))
        if expected != found:
            raise BadInput(f"{other.name} has rows of shape {found}, but {first.name} has {expected}")
    if first.y.shape[1:] != other.y.shape[1:]:
        expected, found = (list(part.y.shape[1:]) for part in (first, other))
        raise BadInput(f"{other.name} has labels of shape {found}, but {first.name} has {expected}")
    if (first.y.dtype.kind == "U") != (other.y.dtype.kind == "U"):
        raise BadInput(f"of {first.name} and {other.name}, one has text labels and the other numbers")


def concatenate(name: str, parts: list[Examples]) -> Examples:
    """Empties `parts` as it copies them, so that memory never holds the rows twice."""
    parts[:] = [part for part in parts if len(part)] or parts[:1]
    for part in parts[1:]:
        check_alike(parts[0], part)
    if len(parts) == 1:
        return replace(parts.pop(), name=name, owners=None)
    y = np.concatenate([part.y for part in parts])
    if any(part.lazy for part in parts):
        chained: list[Any] = [part.x if part.lazy else part for part in parts]
        return Examples(name, ConcatDataset(chained), y)

    def room(*pieces: torch.Tensor) -> torch.Tensor:
        dtype = functools.reduce(torch.promote_types, {piece.dtype for piece in pieces})
        return torch.empty((len(y), *pieces[0].shape[1:]), dtype=dtype)

    x, end = each(room, *(part.x for part in parts)), len(y)
    while parts:
        part = parts.pop()
        end -= len(part)
        put(x, end, part.x)
    return Examples(name, x, y)


def put(whole: Any, start: int, piece: Any) -> None:
    each(lambda into, rows: into[start : start + len(rows)].copy_(rows), whole, piece)


def natural_order(text: object) -> list[Any]:
    """A sort key that puts node2 before node10."""
    pieces = re.split(r"(\d+)", str(text).lower())
    return [[int(piece) if position % 2 else piece for position, piece in enumerate(pieces)], str(text)]

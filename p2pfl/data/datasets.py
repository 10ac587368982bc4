"""Torch Datasets: copied into tensors where that changes nothing, else read batch by batch."""

import itertools
import random  # noqa: TID251 - users' Datasets draw from it
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, Subset, TensorDataset

from p2pfl import streams
from p2pfl.data.examples import (
    Array,
    Examples,
    as_labels,
    as_tensor,
    check_finite,
    concatenate,
    each,
    from_arrays,
    put,
    tensors,
)
from p2pfl.errors import BadInput

MAX_STREAMED_ROWS = 5_000_000
_PROBES = 32
_CHUNK = 256
_LABEL_KEYS = ("y", "label", "labels", "target")


def read(name: str, dataset: Any, room_bytes: int, limit: int | None) -> Examples:
    if (held := _from_tensors(name, dataset)) is not None:
        return held
    if isinstance(dataset, IterableDataset):
        return _from_stream(name, dataset, room_bytes, limit)
    if not hasattr(dataset, "__len__"):
        raise BadInput(f"{name}: {type(dataset).__name__} needs a __len__ method")
    rows = len(dataset)
    if rows == 0:
        return from_arrays(name, np.empty(0), np.empty(0))

    before = _random_state()
    probes = np.linspace(0, rows - 1, min(rows, _PROBES), dtype=int).tolist()
    x, y = batch(name, dataset, probes)
    x_again, y_again = batch(name, dataset, probes)
    repeats = np.array_equal(y, y_again) and all(map(torch.equal, tensors(x), tensors(x_again), strict=False))
    fits = sum(tensor.nbytes for tensor in tensors(x)) // len(probes) * rows <= room_bytes
    if repeats and fits and _random_state() == before:
        whole = each(lambda tensor: tensor.new_empty((rows, *tensor.shape[1:])), x)
        labels = _scan(name, dataset, x, y, into=whole)
        # An augmentation that is rarely applied can pass the probes, but it still draws numbers.
        return (
            from_arrays(name, whole, labels) if _random_state() == before else Examples(name, dataset, labels)
        )

    for tensor in tensors(x):
        check_finite(f"{name} (a sample of its items)", tensor)
    # torchvision's sets list their labels, which saves decoding every image.
    listed = _listed_labels(dataset)
    if listed is not None and len(listed) == rows and np.array_equal(listed[probes], y):
        return Examples(name, dataset, as_labels(name, listed))
    return Examples(name, dataset, _scan(name, dataset, x, y, into=None))


def batch(name: str, dataset: Any, positions: Iterable[int]) -> tuple[Any, Array]:
    """The stacked inputs and labels of some items."""
    return _stacked(name, [_copied(name, dataset[position]) for position in positions])


def joined_subsets(entries: list[Any]) -> Subset[Any] | None:
    """Subsets of one Dataset, as `random_split` gives, as one Subset: its rows are then copied only once."""
    if not all(type(entry) is Subset for entry in entries):
        return None
    bases, indexes = zip(*map(_unwrapped, entries), strict=True)
    if any(base is not bases[0] for base in bases):
        return None
    return Subset(bases[0], np.concatenate(indexes).tolist())


@contextmanager
def repeatable(seed: int) -> Iterator[None]:
    """Seeds the global generators that users' code draws from, and restores them afterwards."""
    threads, cpu = torch.get_num_threads(), torch.device("cpu")
    with streams.globals_kept(cpu):
        streams.seed_globals(seed, cpu)
        # Workers are forked later, and a fork hangs once torch has started its threads.
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)


def _random_state() -> tuple[Any, ...]:
    _, key, *position = np.random.get_state()  # noqa: NPY002
    return random.getstate(), np.asarray(key).tobytes(), position, torch.get_rng_state().numpy().tobytes()


def _split(name: str, item: Any) -> tuple[Any, Any]:
    """An item's inputs and its label."""
    if isinstance(item, Mapping):
        for key in _LABEL_KEYS:
            if key in item and len(item) > 1:
                inputs = {other: value for other, value in item.items() if other != key}
                return inputs["x"] if list(inputs) == ["x"] else inputs, item[key]
    elif isinstance(item, tuple | list) and len(item) > 1:
        return item[0] if len(item) == 2 else tuple(item[:-1]), item[-1]
    raise BadInput(f"{name}: each item must be (input, label), or a dict with a key 'label' among its inputs")


def _copied(name: str, item: Any) -> tuple[Any, Array]:
    """A Dataset may fill the same buffer for every item."""

    def copy(value: Any) -> torch.Tensor:
        if not isinstance(value, torch.Tensor | np.ndarray | np.generic | list | int | float):
            raise BadInput(f"{name}: an input is a {type(value).__name__}; transform it into a tensor")
        return as_tensor(name, value).clone()

    x, y = _split(name, item)
    if isinstance(x, list) and x and isinstance(x[0], torch.Tensor):
        x = tuple(x)
    if isinstance(y, torch.Tensor):
        y = (y.float() if y.dtype == torch.bfloat16 else y).numpy(force=True)
    return each(copy, x), np.array(y)


def _from_tensors(name: str, dataset: Any) -> Examples | None:
    """A TensorDataset, or a Subset of one, without a loop over its rows."""
    base, index = _unwrapped(dataset)
    if getattr(type(base), "__getitem__", None) is not TensorDataset.__getitem__:
        return None
    if index is None:
        return from_arrays(name, *_split(name, tuple(tensor[: len(base)] for tensor in base.tensors)))
    return from_arrays(name, *_split(name, base[torch.from_numpy(index)]))


def _unwrapped(dataset: Any) -> tuple[Any, Array | None]:
    """The Dataset under any plain Subsets, and which of its items they choose."""
    index = None
    while type(dataset) is Subset:
        chosen = np.array(dataset.indices if len(dataset) else [], dtype=np.int64, copy=None)
        dataset, index = dataset.dataset, chosen if index is None else chosen[index]
    return dataset, index


def _listed_labels(dataset: Any) -> Array | None:
    base, index = _unwrapped(dataset)
    targets = getattr(base, "targets", None)
    if not isinstance(targets, list | np.ndarray | torch.Tensor) or getattr(base, "target_transform", None):
        return None
    if len(targets) != len(base):
        return None
    return np.asarray(targets) if index is None else np.asarray(targets)[index]


def _scan(name: str, dataset: Any, sample_x: Any, sample_y: Array, into: Any) -> Array:
    """Reads every item for its label, and keeps the inputs if there is a place for them."""
    expected = each(lambda x: (list(x.shape[1:]), x.dtype), sample_x), sample_y.shape[1:]
    labels = []
    for start in range(0, len(dataset), _CHUNK):
        x, y = batch(name, dataset, range(start, min(start + _CHUNK, len(dataset))))
        if (each(lambda x: (list(x.shape[1:]), x.dtype), x), y.shape[1:]) != expected:
            raise BadInput(f"{name}: items from {start} on differ in shape or dtype from the others")
        labels.append(y)
        if into is not None:
            put(into, start, x)
    return np.concatenate(labels)


def _from_stream(name: str, stream: Iterable[Any], room_bytes: int, limit: int | None) -> Examples:
    """A stream has no random access, which dealing and shuffling need, so one pass of it is kept."""
    items = (_copied(name, item) for item in itertools.islice(stream, limit))
    parts, rows = [from_arrays(name, np.empty(0), np.empty(0))], 0
    while chunk := list(itertools.islice(items, _CHUNK)):
        parts.append(from_arrays(f"{name} (from item {rows})", *_stacked(name, chunk)))
        rows += len(chunk)
        room_bytes -= sum(tensor.nbytes for tensor in tensors(parts[-1].x))
        if room_bytes < 0 or rows > MAX_STREAMED_ROWS:
            raise BadInput(f"{name} has not ended after {rows:,} rows; set data.limit to take fewer")
    return concatenate(name, parts)


def _stacked(name: str, items: list[tuple[Any, Array]]) -> tuple[Any, Array]:
    def stack(*rows: torch.Tensor) -> torch.Tensor:
        if len(shapes := {tuple(row.shape) for row in rows}) > 1:
            raise BadInput(f"{name}: items differ in shape, {min(shapes)} and {max(shapes)}; pad or resize")
        return torch.stack(rows)

    inputs, labels = zip(*items, strict=True)
    return each(stack, *inputs), as_labels(name, labels)

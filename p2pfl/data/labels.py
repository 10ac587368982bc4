"""Decides the task from the labels, and encodes them for the loss."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from gossip.learner import Array
from p2pfl.config.data import Data
from p2pfl.errors import BadInput

if TYPE_CHECKING:
    import torch

Task = Literal["classification", "regression"]
_NO_CLASSES = ("regression", "clustering")
PADDING = -100
"""In a sequence of labels, the position that cross-entropy ignores."""
MAX_CLASSES = 2**20
COMMON_ROWS = 5
"""A label or category in fewer of a site's rows could single someone out, so the site never names it."""
Survey = dict[str, Any]
"""What a site tells the others, as data that msgpack can hold."""


@dataclass(frozen=True)
class Target:
    task: Task
    outputs: int
    names: Array | None = None
    """The sorted labels, if they are not their own class numbers."""
    one_hot: bool = False

    def encode(self, y: Array) -> torch.Tensor:
        import torch

        if self.task == "regression":
            dtype = y.dtype.newbyteorder("=") if y.dtype.kind == "f" else np.float32
            return torch.from_numpy(np.array(y, dtype, order="C"))
        if self.one_hot:
            return torch.from_numpy(y.argmax(axis=1))
        if y.shape[1:] == (1,):
            y = y[:, 0]
        if self.names is not None:
            # Only a random Dataset can come up with a label that was not there when it was loaded.
            if not (known := np.isin(y, self.names)).all():
                raise BadInput(f"the Dataset gave the label {y[~known][0]}, which it did not have at first")
            y = np.searchsorted(self.names, y)
        return torch.from_numpy(np.array(y, np.int64, order="C"))


def survey(
    node: str, y: Array, settings: Data, private: bool = False, common_rows: int = COMMON_ROWS
) -> Survey:
    """What the others need to build the same model, even if they lack some of these labels."""
    told: Survey = {"node": node, "shape": list(y.shape[1:])}
    if private or settings.labels or settings.task in _NO_CLASSES:
        return told
    values, counts = np.unique(y, return_counts=True)
    kind = "text" if y.dtype.kind == "U" else "number"
    if kind == "number" and settings.task is None and (y != np.floor(y.astype(float))).any():
        kind = "amount"
    elif _is_one_hot(y):
        kind = "one-hot"
    common = values[counts >= common_rows].tolist() if kind in ("text", "number") else []
    return told | {"kind": kind, "labels": common, "rows": len(y)}


def agree(surveys: list[Survey], settings: Data, private: bool = False) -> Target:
    """The same target at every site that has the same surveys."""
    first, shape = surveys[0], surveys[0]["shape"]
    for other in surveys:
        if other["shape"] != shape:
            raise BadInput(
                f"{other['node']} has labels of shape {other['shape']}, but {first['node']} {shape}"
            )
    if settings.task in _NO_CLASSES:
        return Target("regression", math.prod(shape))
    if settings.labels:
        return infer("data.labels", np.array(settings.labels), "classification")
    if private:
        raise BadInput(
            "under differential privacy the labels are not learnt from the rows; list every class in "
            'data.labels, or set data.task = "regression"'
        )
    kinds = {survey["kind"]: survey["node"] for survey in surveys}
    if len(kinds) > 1 and (odd := kinds.get("text") or kinds.get("one-hot")):
        usual = next(node for node in kinds.values() if node != odd)
        raise BadInput(
            f"{odd} has {'text' if 'text' in kinds else 'one-hot'} labels but {usual} has numbers; "
            "write them one way or, in tables, translate them with data.label_map"
        )
    if "amount" in kinds:
        return Target("regression", math.prod(shape))
    if "one-hot" in kinds:
        return Target("classification", shape[0], one_hot=True)
    values = np.unique([value for survey in surveys for value in survey["labels"]])
    if len(values) == 0:
        raise BadInput(
            f"no label is in {COMMON_ROWS} rows of one node, so none was shared; list every class in "
            'data.labels, or set data.task = "regression"'
        )
    # Stand-ins for the rows, as many as `infer` needs to judge whether the values repeat.
    rows = min(sum(survey["rows"] for survey in surveys), 10 * len(values))
    y = np.resize(values, max(rows, len(values))).reshape(-1, *[1] * len(shape))
    name = first["node"] if len(surveys) == 1 else "data.source"
    return infer(name, np.broadcast_to(y, (len(y), *shape)), settings.task)


def fitted(name: str, target: Target, y: Array, settings: Data) -> Target:
    """A target that was declared or agreed, checked against these labels."""
    if target.task == "regression":
        return infer(name, y, "regression")
    if _is_one_hot(y) and y.shape[1] == target.outputs:
        return Target(target.task, target.outputs, target.names, one_hot=True)
    known = {*(range(target.outputs) if target.names is None else target.names.tolist())}
    for value in np.unique(y).tolist():
        if value not in known and not (value == PADDING and y.size > len(y)):
            raise unknown(name, value, settings)
    return target


def unknown(name: str, label: Any, settings: Data) -> BadInput:
    if settings.labels:
        return BadInput(f"{name} has the label {label!r:.60}, which is not in data.labels")
    return BadInput(
        f"{name} has the label {label!r:.60}, which is too rare at every node to be shared; "
        'list every class in data.labels, or set data.task = "regression"'
    )


def infer(name: str, y: Array, task: str | None) -> Target:
    per_row = math.prod(y.shape[1:])
    if per_row == 0:
        raise BadInput(f"{name}: y has shape {y.shape}, so the rows have no labels")
    text = y.dtype.kind == "U"
    whole = not text and (y.dtype.kind != "f" or bool((y == np.floor(y)).all()))
    if not text and not whole and task != "regression" and per_row > 1 and _are_probabilities(y):
        raise BadInput(
            f"{name}: each row of y sums to 1, like class probabilities; give each row's class, "
            "or set data.task to regression and give a loss"
        )
    if task in _NO_CLASSES or (task is None and not text and not whole):
        if text:
            raise BadInput(
                f"{name}: data.task is regression, but the labels are text, like {str(y.flat[0])!r}"
            )
        return Target("regression", per_row)

    values = np.unique(y)
    if _is_one_hot(y):
        return Target("classification", per_row, one_hot=True)
    if whole and per_row > 1 and values[0] == PADDING and len(values) > 1 and values[1] >= 0:
        values = values[1:]
    if task is None and not text and not _look_like_classes(y, values):
        raise BadInput(
            f"{name}: the labels are {len(values):,} whole numbers from {int(values[0])} to "
            f"{int(values[-1])}: classes or amounts? Set data.task to classification or regression"
        )
    if not text and not whole and (per_row > 1 or len(values) > max(20, len(y) // 10)):
        raise BadInput(
            f"{name}: data.task is classification, but the labels are {len(values):,} different "
            "fractional numbers; give each row's class, or set data.task to regression"
        )
    if whole and y.dtype.kind != "b" and values[0] >= 0 and int(values[-1]) < MAX_CLASSES:
        return Target("classification", max(2, int(values[-1]) + 1))
    return Target("classification", len(values), values)


def _is_one_hot(y: Array) -> bool:
    if y.ndim != 2 or y.shape[1] < 2 or y.dtype.kind == "U":
        return False
    return bool(((y == 0) | (y == 1)).all() and (y.sum(axis=1) == 1).all())


def _are_probabilities(y: Array) -> bool:
    return bool(y.min() >= 0) and np.allclose(y.sum(axis=-1), 1, atol=1e-3)


def _look_like_classes(y: Array, values: Array) -> bool:
    low, high = int(values[0]), int(values[-1])
    if y.size > len(y):
        # Tokens are stored as integers; floats or booleans here are several targets a row.
        return y.dtype.kind in "iu" and low >= 0
    few_and_small = len(values) <= 20 and low >= -1 and high < 100
    numbered = low in (0, 1) and len(values) >= 0.9 * high and len(y) >= 2 * len(values)
    return few_and_small or numbered

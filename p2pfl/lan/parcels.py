"""What a launcher and an agent hand each other: the experiment one way, the shape of the data the other."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from p2pfl.config import shipping
from p2pfl.config.experiment import Experiment
from p2pfl.data.batches import NestedRows
from p2pfl.data.examples import each
from p2pfl.data.rows import FederatedData, Rows, Split, TensorRows
from p2pfl.data.tables import Encoder
from p2pfl.errors import BadInput
from p2pfl.lan.site import spread
from p2pfl.usercode import is_reference

MAX_PACKED_BYTES = 2**30
_BLANK_ROWS = 3


def packed(experiment: Experiment, with_rows: bool) -> tuple[list[str], dict[str, bytes]]:
    """The settings that name files here, and those files by path: code, graphs, traces and perhaps rows."""
    if not with_rows:
        code = {key: getattr(experiment.data, key) for key in ("source", "test")}
        experiment = experiment.replace("data", **{key: None for key in code if not is_reference(code[key])})
    needs = shipping.needs(experiment)
    files = {file for each in needs.values() for file in each}
    if sum(file.stat().st_size for file in files) > MAX_PACKED_BYTES:
        raise BadInput(
            f"the experiment's files exceed {MAX_PACKED_BYTES >> 30} GiB, too much to send to every node; "
            "load the data in a code.py:function that reads it where the node runs"
        )
    return list(needs), {str(file): file.read_bytes() for file in files}


def unpacked(settings: dict[str, Any], named: list[str], files: dict[str, bytes], folder: Path) -> Experiment:
    return shipping.moved(Experiment.model_validate(_with_lists(settings)), named, files.items(), folder)


def blank_of(plan: Any, node: int) -> dict[str, Any]:
    """Enough for a launcher with no rows to build the model: their shapes, and what the sites agreed."""
    data: FederatedData = plan.data

    def zeros(rows: torch.Tensor) -> Any:
        dtype = torch.float32 if rows.dtype == torch.bfloat16 else rows.dtype
        return torch.zeros((_BLANK_ROWS, *rows.shape[1:]), dtype=dtype).numpy()

    return {
        "rows": each(zeros, data.train.rows.take(np.arange(0))),
        "counts": (plan.rows[node], len(data.test.shards[node])),
        "target": (data.task, data.outputs, data.labels),
        "encoder": data.encoder and data.encoder.model_dump(),
    }


def from_blanks(blanks: list[dict[str, Any]]) -> FederatedData:
    def rows(count: int) -> Rows:
        x, y = each(lambda zeros: torch.tensor(zeros[:count]), blanks[0]["rows"])
        return TensorRows(x, y) if isinstance(x, torch.Tensor) else NestedRows(x, y)

    counts = [blank["counts"][0] for blank in blanks]
    train = spread(Split(rows(_BLANK_ROWS), [np.zeros(counts[0], np.int64)]), 0, counts)
    test = Split(rows(0), [np.arange(0)] * len(blanks))
    task, outputs, labels = blanks[0]["target"]
    encoder = blanks[0]["encoder"] and Encoder.model_validate(blanks[0]["encoder"])
    # Early stopping asks for validation rows, though the launcher never looks at one.
    return FederatedData(train, test, train, task, outputs, labels and list(labels), encoder)


def _with_lists(value: Any) -> Any:
    """The codec gives tuples, which as a data source would mean (x, y)."""
    if isinstance(value, dict):
        return {key: _with_lists(item) for key, item in value.items()}
    return [_with_lists(item) for item in value] if isinstance(value, tuple) else value

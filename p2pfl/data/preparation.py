"""What a run keeps of its data, so that new rows are prepared as the training rows were."""

import json
import logging
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from pydantic import ValidationError

from p2pfl.config.data import Data
from p2pfl.data import idx, npz, sources
from p2pfl.data.batches import reshaped
from p2pfl.data.examples import as_tensor, check_finite, each, tensors
from p2pfl.data.rows import FederatedData
from p2pfl.data.tables import Encoder, read_table
from p2pfl.data.tables.schema import Plain
from p2pfl.errors import BadInput, check_format

FILE = "encoder.json"
FORMAT = 1
_READING = {"label", "id", "columns", "ignore", "missing", "decimal", "shape"}


class Preparation(Plain):
    format: int = FORMAT
    task: Literal["classification", "regression"]
    outputs: int
    labels: list[Any] | None
    row_shape: list[int] | None
    """None if a row has several inputs."""
    reading: dict[str, Any]
    """The settings that say how a file is read."""
    table: Encoder | None

    @classmethod
    def of(cls, data: FederatedData, settings: Data) -> Self:
        x, _ = data.train.rows.take(np.arange(0))
        return cls(
            task=data.task,
            outputs=data.outputs,
            labels=data.labels,
            row_shape=list(x.shape[1:]) if isinstance(x, torch.Tensor) else None,
            reading={key: getattr(settings, key) for key in sorted(_READING)},
            table=data.encoder,
        )

    @classmethod
    def load(cls, folder: Path) -> Self:
        path = folder / FILE
        try:
            stored = json.loads(path.read_bytes())
            check_format(path, stored["format"], FORMAT)
            return cls.model_validate(stored)
        except BadInput:
            raise
        except OSError as error:
            raise BadInput(f"cannot read {path}: {error.strerror}") from None
        except ValidationError, ValueError, KeyError, TypeError:
            raise BadInput(f"{path} is damaged; copy it again from the run") from None

    def read(self, source: Any) -> tuple[Any, dict[str, list[str]]]:
        """The model's inputs from a file or from arrays, and the table's `id` column if it has one."""
        settings = Data(**self.reading)
        path = Path(source) if isinstance(source, str | Path) else None
        name, ids = str(path or "the input"), {}
        if path and not path.is_file():
            raise BadInput(f"there is no file {path}")
        if self.table:
            if not (path and sources.is_table(path)):
                raise BadInput(f"this model was trained on a table, and {name} is not a table's file")
            features = self.table.agreed.features
            categories = {
                feature.name: feature.categories for feature in features if feature.categories is not None
            }
            settings = settings.model_copy(update={"categories": categories})
            table = read_table(path, settings, [feature.name for feature in features])
            values = self.table.agreed.values(table)
            for line in self.table.agreed.unknowns(table, values):
                logging.getLogger("p2pfl").warning(line)
            source = self.table.encode(values)
            if column := table.find(settings.id):
                ids[str(settings.id)] = column.strings()
        elif path:
            source = _array_in(path)
        x = reshaped(name, each(lambda part: _rows(name, part), source), settings.shape)
        if self.row_shape is not None and [list(part.shape[1:]) for part in tensors(x)] != [self.row_shape]:
            found = each(lambda part: list(part.shape[1:]), x)
            raise BadInput(f"{name} has rows of shape {found}, but the model was trained on {self.row_shape}")
        return x, ids


def _array_in(path: Path) -> Any:
    if path.suffix.lower() == ".npz":
        return npz.read_inputs(path)
    if idx.is_images(path):
        return idx.scaled(idx.read_array(path))
    raise BadInput(f"this model was trained on arrays, so {path} must be an .npz or IDX images file")


def _rows(name: str, values: Any) -> torch.Tensor:
    x = as_tensor(name, values)
    if x.ndim == 0 or len(x) == 0:
        raise BadInput(f"{name} has no rows")
    check_finite(name, x)
    return x

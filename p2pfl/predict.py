"""A finished run's model on new rows. It needs the run folder, and none of the training data."""

import csv
import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors.torch
import torch
from torch import nn

from p2pfl import usercode
from p2pfl.config.loading import PYTHON_OBJECT, read_toml
from p2pfl.config.model import BUILT_IN, Model
from p2pfl.data.examples import Array, each, tensors
from p2pfl.data.files import reading
from p2pfl.data.preparation import Preparation
from p2pfl.errors import BadInput
from p2pfl.learning import models, objective
from p2pfl.learning.heap import joined, keep_freed_memory
from p2pfl.report.folder import read_summary
from p2pfl.report.table import inert

_ELEMENTS_AT_ONCE = 2**17


@dataclass(frozen=True)
class Predictions:
    columns: dict[str, list[Any]]
    """The rows' ids if they have any, `prediction`, and any probabilities. Ready for `pandas.DataFrame`."""

    @classmethod
    def of_classes(
        cls, ids: dict[str, list[str]], chances: Array, labels: Sequence[Any] | None, probabilities: bool
    ) -> Predictions:
        """`chances` has a row for each input row and a column for each class."""
        names = list(range(chances.shape[1]) if labels is None else labels)
        columns: dict[str, list[Any]] = {**ids, "prediction": [names[c] for c in chances.argmax(1).tolist()]}
        if probabilities:
            columns |= {f"probability_{name}": _listed(chances[:, c]) for c, name in enumerate(names)}
        return cls(columns)

    @classmethod
    def of_values(cls, ids: dict[str, list[str]], values: Array) -> Predictions:
        """Several values a row become `prediction_0`, `prediction_1` and so on."""
        values = values.reshape(len(values), -1)
        if values.shape[1] == 1:
            return cls({**ids, "prediction": _listed(values[:, 0])})
        return cls(ids | {f"prediction_{place}": _listed(column) for place, column in enumerate(values.T)})

    def write(self, file: IO[str]) -> None:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(inert, self.columns))
        writer.writerows(zip(*(map(inert, column) for column in self.columns.values()), strict=True))


def predict(
    folder: str | Path,
    inputs: Sequence[Any],
    probabilities: bool = False,
    node: int | None = None,
    model: Any = None,
) -> Predictions:
    """See `Run.predict`."""
    folder = Path(folder)
    summary = read_summary(folder)
    if summary is None or summary["status"] != "finished":
        raise BadInput(f"{folder} holds no finished run")
    if not inputs:
        raise BadInput("name the rows to predict")
    experiment = read_toml(folder / "experiment.toml")
    if elsewhere := _other_predictor(experiment):
        return importlib.import_module(elsewhere).predict(folder, inputs, probabilities, node)

    preparation = Preparation.load(folder)
    if probabilities and preparation.task == "regression":
        raise BadInput(f"{folder} predicts amounts, which have no probabilities")
    settings = experiment["model"]
    if model is not None and settings["name"] not in BUILT_IN:
        settings["name"] = model
    if settings["name"] == PYTHON_OBJECT:
        raise BadInput(
            f"the model of {folder} was passed from Python; call Run(folder).predict(rows, model=...) with it"
        )
    batches = [preparation.read(source) for source in inputs]
    network = Model(**settings)
    module = _restored(_weights(folder, experiment, node), network, batches[0][0], preparation.outputs)
    outputs = [_outputs(module, x, network.name in BUILT_IN) for x, _ in batches]
    gives_probability = _gives_probability(module, batches[0][0], network.name in BUILT_IN)
    return _interpreted(torch.cat(outputs), ids_of(batches), preparation, gives_probability, probabilities)


def ids_of(batches: list[tuple[Any, dict[str, list[str]]]]) -> dict[str, list[str]]:
    """From `Preparation.read` of each input. The rows of a file that has no id column get empty ones."""
    names = {name for _, ids in batches for name in ids}
    return {
        name: [id for x, ids in batches for id in ids.get(name, [""] * len(tensors(x)[0]))] for name in names
    }


def _other_predictor(experiment: dict[str, Any]) -> str | None:
    """For a model that is no network: the module that has `predict(folder, inputs, probabilities, node)`."""
    if experiment["protocol"]["name"] == "vertical":
        return "p2pfl.vertical.predict"
    return "p2pfl.horizontal.predict" if experiment["model"]["name"] in ("kmeans", "mocha") else None


def _weights(folder: Path, experiment: dict[str, Any], node: int | None) -> Path:
    if node is None:
        if experiment["train"].get("private"):
            raise BadInput(f"each node of {folder} trained layers of its own; choose a model with --node")
        return folder / "model.safetensors"
    path = folder / "personal" / f"node-{node}.safetensors"
    if not path.is_file():
        raise BadInput(f"{folder} holds no model of node {node}'s own; leave --node out for the shared one")
    return path


def _restored(weights: Path, network: Model, x: Any, outputs: int) -> nn.Module:
    with reading(weights, "a model"):
        state = safetensors.torch.load_file(weights)
    # Building a module draws its first weights, which must not move the caller's random numbers.
    with torch.random.fork_rng(devices=[]):
        module = models.build(network, x, outputs)
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        raise BadInput(f"{weights} does not fit the model: {usercode.describe(error):.300}") from None
    return module.eval()


def _gives_probability(module: nn.Module, x: Any, built_in: bool) -> bool:
    """Judged as in training, from the graph of a module that ends in a sigmoid."""
    with torch.enable_grad():
        output = _output(module, x, built_in, 0, 2)
    return objective.kind_of(output, torch.zeros(2), "classification", 2) == "probability"


def _outputs(module: nn.Module, x: Any, built_in: bool) -> torch.Tensor:
    rows = len(tensors(x)[0])
    step = max(2, _ELEMENTS_AT_ONCE // max(1, sum(part[0].numel() for part in tensors(x))))
    keep_freed_memory()
    with torch.no_grad():
        return joined(_output(module, x, built_in, at, min(at + step, rows)) for at in range(0, rows, step))


def _output(module: nn.Module, x: Any, built_in: bool, start: int, end: int) -> torch.Tensor:
    # A lone row goes in twice, or a module's `squeeze()` would drop its dimension.
    index = torch.arange(start, max(end, start + 2)).clamp(max=len(tensors(x)[0]) - 1)
    dtype = next(
        (weight.dtype for weight in module.parameters() if weight.is_floating_point()), torch.float32
    )
    x = each(lambda part: part[index].to(dtype if built_in or part.is_floating_point() else part.dtype), x)
    try:
        output = objective.predict(module, x)
    except Exception as error:
        raise BadInput(f"the model fails on these rows: {usercode.describe(error)}") from error
    if not isinstance(output, torch.Tensor) or output.shape[:1] != index.shape:
        raise BadInput(
            "the model does not give one tensor with a row for each input; call `run.model` yourself"
        )
    return output[: end - start]


def _interpreted(
    output: torch.Tensor,
    ids: dict[str, list[str]],
    preparation: Preparation,
    gives_probability: bool,
    probabilities: bool,
) -> Predictions:
    output = output.float()
    if not (finite := ~output.reshape(len(output), -1).isnan().any(1)).all():
        raise BadInput(
            f"the model gives NaN for row {int(finite.int().argmin()) + 1}; check that row's values"
        )
    if preparation.task == "regression":
        amounts = output.numpy()
        if table := preparation.table:
            amounts = amounts.astype(np.float64) * table.label.unit + table.label.centre
        return Predictions.of_values(ids, amounts)
    if output[0].numel() == 1 and preparation.outputs <= 2:
        second = output.flatten() if gives_probability else output.flatten().sigmoid()
        chances = torch.stack([1 - second, second], 1)
    elif output.ndim > 1 and output.shape[-1] >= preparation.outputs:
        chances = (output if preparation.labels is None else output[..., : preparation.outputs]).softmax(-1)
    else:
        raise BadInput(
            f"the model gives shape {list(output.shape[1:])} a row, not a score for each of "
            f"{preparation.outputs} classes; call `run.model` yourself"
        )
    if chances[0].numel() == chances.shape[-1]:
        chances = chances.reshape(len(chances), -1)
        return Predictions.of_classes(ids, chances.numpy(), preparation.labels, probabilities)
    if probabilities:
        raise BadInput("the model gives a class for each position of a row; leave the probabilities out")
    classes = chances.argmax(-1).numpy()
    return Predictions.of_values(
        ids, np.array(preparation.labels)[classes] if preparation.labels else classes
    )


def _listed(values: Array) -> list[Any]:
    """A float32 keeps its own few digits, so that 0.1 is not printed as 0.10000000149011612."""
    return (values.astype(str).astype(float) if values.dtype == np.float32 else values).tolist()

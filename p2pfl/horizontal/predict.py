"""`p2pfl predict` for k-means and MOCHA."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from p2pfl.clusters import squared_distances
from p2pfl.data.files import reading
from p2pfl.data.preparation import Preparation
from p2pfl.errors import BadInput
from p2pfl.horizontal.mocha import classes
from p2pfl.horizontal.shards import flat
from p2pfl.predict import Predictions, ids_of


def predict(folder: Path, inputs: Sequence[Any], probabilities: bool, node: int | None) -> Predictions:
    if probabilities:
        raise BadInput("kmeans and mocha give no probabilities")
    preparation, path = Preparation.load(folder), folder / "model.safetensors"
    with reading(path, "a model"):
        model = safetensors.numpy.load_file(path)
    batches = [preparation.read(source) for source in inputs]
    x = np.concatenate([flat(rows) for rows, _ in batches])
    ids = ids_of(batches)
    if "centroids" in model:
        return Predictions.of_values(ids, squared_distances(x, model["centroids"]).argmin(axis=1))
    if node is None or not 0 <= node < len(model["weights"]):
        raise BadInput(
            f"mocha has a model for each node; choose from 0 to {len(model['weights']) - 1} with --node"
        )
    outputs = x @ model["weights"][node] + model["bias"][node]
    if preparation.task == "classification":
        return Predictions.of_classes(
            ids, np.eye(preparation.outputs)[classes(outputs)], preparation.labels, False
        )
    if table := preparation.table:
        outputs = outputs * table.label.unit + table.label.centre
    return Predictions.of_values(ids, outputs)

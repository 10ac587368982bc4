"""From a source to each node's training, validation and test rows."""

from dataclasses import replace

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray

from p2pfl import usercode
from p2pfl.config.data import Data
from p2pfl.data import datasets, labels, partitions, sources
from p2pfl.data.batches import as_rows, reshaped
from p2pfl.data.examples import Examples, Owners, Source, check_alike
from p2pfl.data.partitions import NOBODY
from p2pfl.data.rows import FederatedData, Index, Split
from p2pfl.data.sites import Sites
from p2pfl.data.tables import Encoder, Schema, pooling, statistics
from p2pfl.errors import BadInput

TEST_FRACTION = 0.2
_REGRESSION_BINS = 10


def load(
    settings: Data,
    nodes: int | None,
    seed: int,
    default_nodes: int,
    private: bool = False,
    sites: Sites | None = None,
) -> FederatedData:
    """Reads the data and deals it out. If `nodes` is None, the data's owners or `default_nodes` decide.

    Held-out rows stay in `train.rows`, which saves a copy, so training must go through the shards.
    If `private`, the model's shape and the scaling come only from what the settings declare. With `sites`,
    the source is one node's own rows, and the labels and the encoding are agreed with the others.
    """
    rng = np.random.default_rng([seed % 2**64, *b"data"])
    with datasets.repeatable(int(rng.integers(2**32))):
        return _load(settings, nodes, default_nodes, rng, private, sites)


def _load(
    settings: Data, nodes: int | None, default_nodes: int, rng: Generator, private: bool, sites: Sites | None
) -> FederatedData:
    # The target is settled before any rows are dropped, so that the model does not depend on the sample.
    if files := sources.table_files(settings):
        source, schema = pooling.read(settings, *files, private, sites)
        train, test, target = source.train, source.test, schema.target
    else:
        schema, (train, test) = None, _checked(sources.read(settings), settings)
        if settings.task == "clustering":
            train, test = _unlabelled(train), test and _unlabelled(test)
        target = _target(train, test, settings, private, sites)

    natural = _is_natural(settings, train)
    if nodes is None:
        nodes = len(train.owners.names) if train.owners else default_nodes
    if natural:
        train, test = _choose_owners(train, test, nodes, rng)
    if settings.limit is not None and settings.limit < len(train):
        train = train.select(np.sort(rng.choice(len(train), settings.limit, replace=False)))

    if natural and train.owners:
        owner = train.owners.of_row.copy()
    else:
        if settings.partition in ("dirichlet", "classes") and target.task == "classification":
            _require_one_class_a_row(settings, train, target)
        owner = partitions.generate(settings, _classes(train, train, target), nodes, rng)

    def hold_out(fraction: float, purpose: str, fix: str) -> tuple[Examples, Index]:
        held = partitions.hold_out(owner, fraction, rng)
        if len(held) == 0:
            raise BadInput(f"{train.name} has too few rows a node to hold any out for {purpose}; {fix}")
        held_out = train.select(held), owner[held]
        owner[held] = NOBODY
        return held_out

    if test is None:
        tested = hold_out(TEST_FRACTION, "testing", "set data.test, or lower `nodes`")
    elif natural and test.owners:
        tested = test, test.owners.of_row
    else:
        classes = _classes(train, train, target), _classes(test, train, target)
        tested = test, partitions.follow(classes[0], owner, classes[1], rng)
    validation = None
    if settings.validation:
        validation = hold_out(settings.validation, "validation", "raise data.validation, or lower `nodes`")
    encoder = _encoder(schema, train, owner != NOBODY, sites) if schema else None

    def split(examples: Examples, owner: Index) -> Split:
        if encoder:
            x = torch.from_numpy(encoder.encode(examples.x.numpy()))
            examples = replace(examples, x=x, y=encoder.encode_labels(examples.y))
        return Split(as_rows(examples, target, settings.shape), partitions.shards(owner, nodes))

    names = None if target.names is None else target.names.tolist()
    splits = split(train, owner), split(*tested), split(*validation) if validation else None
    return FederatedData(*splits, target.task, target.outputs, names, encoder)


def _target(
    train: Examples, test: Examples | None, settings: Data, private: bool, sites: Sites | None
) -> labels.Target:
    y = train.y if test is None else np.concatenate([train.y, test.y])
    # The classes of one set that is only dealt out to simulate nodes are no node's secret.
    private = private and bool(sites or (train.owners and train.owners.are_nodes))
    if not (sites or private or settings.labels):
        return labels.infer(train.name, y, settings.task)
    own = labels.survey(sites.name if sites else train.name, y, settings, private)
    agreed = labels.agree(sites.gather(own) if sites else [own], settings, private)
    return labels.fitted(train.name, agreed, y, settings)


def _unlabelled(examples: Examples) -> Examples:
    return replace(examples, y=np.zeros(len(examples)))


def _encoder(schema: Schema, train: Examples, is_training: NDArray[np.bool], sites: Sites | None) -> Encoder:
    own = statistics(schema, train.x.numpy()[is_training], train.y[is_training])
    return Encoder.fit(schema, sites.add(own) if sites and len(own) else own)


def _checked(source: Source, settings: Data) -> tuple[Examples, Examples | None]:
    train, test = source.train, source.test
    if len(train) == 0:
        raise BadInput(f"{train.name} has no rows")
    first = _first_row(train, settings.shape)
    if test is not None and len(test) == 0:
        if settings.test is not None:
            raise BadInput(f"{test.name} has no rows")
        test = None
    if test is not None:
        check_alike(first, _first_row(test, settings.shape))
    return train, test


def _first_row(examples: Examples, shape: list[int] | None) -> Examples:
    """The first row as the model will see it."""
    try:
        x, y = datasets.batch(examples.name, examples.x if examples.lazy else examples, [0])
    except BadInput:
        raise
    except Exception as error:
        raise BadInput(f"{examples.name} could not be read: {usercode.describe(error)}") from error
    return Examples(examples.name, reshaped(examples.name, x, shape), y)


def _is_natural(settings: Data, train: Examples) -> bool:
    if settings.partition not in (None, "natural", "column"):
        return False
    if train.owners is None and settings.column is not None:
        raise BadInput(f"data.column is {settings.column!r}, but {train.name} has no array of that name")
    if train.owners is None and settings.partition is not None:
        raise BadInput(
            f"data.partition is natural, but the rows of {train.name} have no owners; "
            "set data.column, or give one file a node"
        )
    return train.owners is not None


def _choose_owners(
    train: Examples, test: Examples | None, nodes: int, rng: Generator
) -> tuple[Examples, Examples | None]:
    """Keeps the rows of `nodes` owners, numbered as nodes. Test rows keep owners only if they match."""
    assert train.owners
    names, listed = train.owners.names, train.owners.are_nodes
    if listed and nodes != len(names):
        raise BadInput(f"nodes is {nodes}, but {train.name} gives data for {len(names)}; leave `nodes` out")
    if nodes > len(names):
        raise BadInput(f"nodes is {nodes}, but {train.name} has only {len(names)} owners; lower `nodes`")
    chosen = [names[position] for position in np.sort(rng.choice(len(names), nodes, replace=False))]
    node_of = {name: node for node, name in enumerate(chosen)}

    def of_chosen(examples: Examples, owners: Owners) -> Examples:
        node = np.array([node_of.get(name, NOBODY) for name in owners.names])[owners.of_row]
        examples = replace(examples, owners=Owners(chosen, node))
        if nodes < len(names):
            examples = examples.select(np.flatnonzero(node != NOBODY))
        if len(examples) == 0:
            raise BadInput(f"{examples.name} has no rows of the {nodes} chosen owners; raise `nodes`")
        return examples

    if test is not None and test.owners:
        if listed and test.owners.are_nodes and len(test.owners.names) not in (1, nodes):
            raise BadInput(f"data.test gives rows for {len(test.owners.names)} nodes, but there are {nodes}")
        if listed:
            same_owners = test.owners.are_nodes and test.owners.names == names
        else:
            same_owners = not test.owners.are_nodes and not set(names).isdisjoint(test.owners.names)
        test = of_chosen(test, test.owners) if same_owners else replace(test, owners=None)
    return of_chosen(train, train.owners), test


def _require_one_class_a_row(settings: Data, train: Examples, target: labels.Target) -> None:
    if target.encode(train.y[:1]).ndim > 1:
        raise BadInput(
            f"data.partition {settings.partition!r} needs one label a row, but {train.name} has a "
            "sequence of them; choose iid or quantity"
        )


def _classes(examples: Examples, train: Examples, target: labels.Target) -> Index:
    """What label skew is measured in: classes, or deciles of the first regression target."""
    if target.task == "regression":
        values, reference = (part.y.reshape(len(part), -1)[:, 0].astype(float) for part in (examples, train))
        return np.searchsorted(
            np.quantile(reference, np.arange(1, _REGRESSION_BINS) / _REGRESSION_BINS), values
        )
    encoded = target.encode(examples.y).numpy()
    return encoded if encoded.ndim == 1 else np.zeros(len(encoded), np.int64)

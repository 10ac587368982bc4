"""Finds the reader for whatever the user gave as a source."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset

from p2pfl import usercode
from p2pfl.capacity import memory_bytes
from p2pfl.config.data import BUILT_IN, Data
from p2pfl.config.section import suggest
from p2pfl.data import builtin, datasets, idx, leaf, npz
from p2pfl.data.examples import Examples, Owners, Source, concatenate, from_arrays, natural_order, tensors
from p2pfl.errors import BadInput

_TABLE_ENDINGS = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".txt", ".data", ".test", ".parquet", ".xlsx")


def read(settings: Data) -> Source:
    """The training rows, and the test rows if the user or the source sets some apart."""
    if settings.test is None:
        return _Reader(settings, settings.limit).read("data.source", settings.source)
    test_reader = _Reader(settings, None)
    test = test_reader.read("data.test", settings.test)
    reader = _Reader(settings, settings.limit, test_files=frozenset(test_reader.files))
    train = reader.read("data.source", settings.source).train
    return Source(train, test.train if test.test is None else test.test)


def is_table(path: Path) -> bool:
    return path.name.lower().endswith(_TABLE_ENDINGS) and not path.is_dir()


def table_files(settings: Data) -> tuple[Path | list[Path], Path | list[Path] | None] | None:
    """The training and test tables, if the source is tables. A list is one file a node."""
    test = _tables("data.test", settings.test, frozenset())
    test_files = test if isinstance(test, list) else [test] if test else []
    train = _tables("data.source", settings.source, frozenset(path.resolve() for path in test_files))
    if settings.test is not None and (train is None) != (test is None):
        raise BadInput("of data.source and data.test only one is a table; give both in the same form")
    return None if train is None else (train, test)


def _tables(name: str, value: Any, skipped: frozenset[Path]) -> Path | list[Path] | None:
    entries = value if isinstance(value, list) else [value]
    if not entries or not all(isinstance(entry, str | Path) for entry in entries):
        return None
    if any(entry in BUILT_IN or usercode.is_reference(entry) for entry in entries):
        return None
    paths = [Path(entry) for entry in entries]
    files = [file for path in paths for file in ([path] if path.exists() else _matches(name, path, skipped))]
    if not any(map(is_table, files)):
        return None
    if (other := next((file for file in files if not is_table(file)), None)) is not None:
        raise BadInput(f"{name} names both tables and {other}; give every node's rows in the same form")
    return files if isinstance(value, list) or files != paths else files[0]


class _Reader:
    def __init__(self, settings: Data, limit: int | None, test_files: frozenset[Path] | None = None):
        self.column = settings.column
        self.labelled = settings.task != "clustering"
        self.limit = limit
        self.test_files = test_files
        """None unless data.test replaces the source's own split."""
        self.files: set[Path] = set()
        self.room_bytes = memory_bytes() // 4

    def read(self, name: str, value: Any) -> Source:
        if isinstance(value, str) and value in BUILT_IN:
            return builtin.read(value)
        if usercode.is_reference(value):
            name, value = value, usercode.resolve(value)
        if isinstance(value, str | Path):
            return self._path(name, Path(value))
        try:
            return self._object(name, value)
        except BadInput:
            raise
        except Exception as error:
            raise BadInput(f"{name} could not be read: {usercode.describe(error)}") from error

    def _object(self, name: str, value: Any) -> Source:
        if isinstance(value, DataLoader):
            raise BadInput(f"{name} is a DataLoader; give its .dataset, and set train.batch_size")
        if isinstance(value, Mapping):
            return npz.from_named(name, value, self.column, self.labelled)
        if not self.labelled and _is_array(value):
            return npz.from_named(name, {"x": value}, None, self.labelled)
        if isinstance(value, list) and not (self.labelled and len(value) == 2 and _is_array(value[1])):
            return self._per_node(name, value)
        if isinstance(value, tuple | list):
            if len(value) != 2 or isinstance(value[1], tuple | str) or _is_dataset(value[1]):
                raise BadInput(
                    f"{name}: a tuple must be (x, y); give a list for one source a node, "
                    "and test rows as data.test"
                )
            return Source(from_arrays(name, *value))
        if _is_dataset(value):
            examples = datasets.read(name, value, self.room_bytes, self.limit)
            if not examples.lazy:
                self.room_bytes -= sum(tensor.nbytes for tensor in tensors(examples.x))
            return Source(examples)
        if callable(value):
            return self.read(name, value())
        raise BadInput(
            f"{name} must be a Dataset, an (x, y) pair or a list of them, not {type(value).__name__}"
        )

    def _path(self, name: str, path: Path) -> Source:
        if not path.exists():
            return self._per_node(str(path), _matches(name, path, self.test_files or frozenset()))
        self.files.add(path.resolve())
        if path.is_dir():
            return _folder(path)
        file = path.name.lower()
        if file.endswith(".npz"):
            return npz.read(path, self.column, self.labelled)
        if file.endswith(".json"):
            return leaf.read_files(path, [path])
        if file.endswith(leaf.TAR_ENDINGS):
            return leaf.read_tar(path)
        if idx.is_images(path):
            return Source(idx.read_images(path))
        if is_table(path):
            raise BadInput(f"{name}: give the table {path} as data.source itself")
        if file.endswith(".py"):
            raise BadInput(f"{name}: name the function too, as in {path.name}:load")
        raise BadInput(
            f"{path} is not a table (.csv, .tsv, .xlsx, .parquet), an .npz file, IDX images or LEAF"
        )

    def _per_node(self, name: str, entries: list[Any]) -> Source:
        if not entries:
            raise BadInput(f"{name} is an empty list; give one source a node")
        if self.column is None and (joined := datasets.joined_subsets(entries)) is not None:
            owners = Owners.listed([len(entry) for entry in entries])
            return Source(replace(self.read(name, joined).train, owners=owners))
        sources = [self.read(f"{name}[{node}]", entry) for node, entry in enumerate(entries)]
        train, test = [source.train for source in sources], []
        if self.test_files is None and any(source.test is not None for source in sources):
            for source in sources:
                if source.test is None and len(source.train):
                    raise BadInput(
                        f"{source.train.name} has no test rows but other nodes do; add some, or set data.test"
                    )
            test = [source.train if source.test is None else source.test for source in sources]
        sources.clear()
        return Source(self._pooled(name, train), self._pooled(f"{name} (test rows)", test) if test else None)

    def _pooled(self, name: str, parts: list[Examples]) -> Examples:
        sizes = [len(part) for part in parts]
        owners: Owners | None = None
        if self.column is None:
            owners = Owners.listed(sizes)
        elif any(sizes) and all(part.owners for part in parts if len(part)):
            groups = [
                np.array(part.owners.names)[part.owners.of_row] for part in parts if part and part.owners
            ]
            owners = Owners.named(np.concatenate(groups))
        return replace(concatenate(name, parts), owners=owners)


def _matches(name: str, pattern: Path, skipped: frozenset[Path]) -> list[Path]:
    # Only what does not exist is a pattern: the folders above it may have brackets in their names.
    folder = next(parent for parent in pattern.parents if parent.is_dir())
    rest = str(pattern.relative_to(folder))
    if not re.search(r"[*?[]", rest):
        hint = "" if pattern.suffix else f"; for a built-in set, {suggest(pattern.name, BUILT_IN)}"
        raise BadInput(f"{name}: there is no file or folder {pattern}{hint}")
    found = [
        path
        for path in folder.glob(re.sub(r"\*\*+(?!/)", "*", rest))
        if not path.name.startswith((".", "~$")) and path.resolve() not in skipped
    ]
    if not found:
        raise BadInput(f"{name}: no file matches {pattern}")
    return sorted(found, key=natural_order)


def _folder(folder: Path) -> Source:
    for place in (folder, folder / "raw"):
        if any(map(idx.is_images, place.glob("*"))):
            return idx.read_folder(place)
    if files := leaf.files_in(folder):
        return leaf.read_files(folder, files)
    tars = [path for path in folder.iterdir() if path.name.lower().endswith(leaf.TAR_ENDINGS)]
    if len(tars) == 1:
        return leaf.read_tar(tars[0])
    raise BadInput(f"{folder} holds no IDX or LEAF files; for one file a node, write {folder / '*.npz'}")


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and not isinstance(value, str | Dataset)


def _is_dataset(value: Any) -> bool:
    """Like a DataLoader, this accepts any object that has a length and items."""
    if isinstance(value, Dataset):
        return True
    plain = isinstance(value, list | type) or _is_array(value)
    return not plain and hasattr(value, "__getitem__") and hasattr(value, "__len__")

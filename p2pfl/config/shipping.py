"""Carries an experiment's files to a worker that does not share this machine's disks."""

import glob
from collections.abc import Callable, Container, Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from p2pfl import usercode
from p2pfl.config.experiment import Experiment

_PATH_FIELDS = ("source", "test", "name", "file", "trained")


def needs(experiment: Experiment) -> dict[str, list[Path]]:
    """For each setting that names files here, those files. Any other path is the worker's to find."""
    found: dict[str, list[Path]] = {}

    def note(value: str) -> str:
        if files := _files(value):
            found[value] = files
        return value

    _with_paths(experiment, "", note)
    return found


def moved(
    experiment: Experiment, settings: Container[str], files: Iterable[tuple[str, bytes]], root: Path
) -> Experiment:
    """Lays the files under `root` by their whole paths, and points these `settings` there."""
    for path, content in files:
        copy = Path(f"{root}{path}")
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(content)
    return _with_paths(experiment, "", lambda value: f"{root}{value}" if value in settings else value)


def _with_paths(value: Any, field: str, change: Callable[[str], str]) -> Any:
    if isinstance(value, BaseModel):
        before = dict(value)
        after = {name: _with_paths(item, name, change) for name, item in before.items()}
        return value.model_copy(
            update={name: item for name, item in after.items() if item is not before[name]}
        )
    if type(value) is list:
        items = [_with_paths(item, field, change) for item in value]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else items
    if type(value) is dict and value:
        return {name: _with_paths(item, "", change) for name, item in value.items()}
    if (
        isinstance(value, str)
        and value.startswith("/")
        and (field in _PATH_FIELDS or usercode.is_reference(value))
    ):
        return change(value)
    return value


def _files(value: str) -> list[Path]:
    if usercode.is_reference(value):
        code = Path(value.rpartition(":")[0])
        return sorted(code.parent.glob("*.py")) if code.is_file() else []  # it may import its neighbours
    matches = [Path(value)] if Path(value).exists() else map(Path, glob.glob(value, recursive=True))
    return [file for match in matches for file in (match, *match.rglob("*")) if file.is_file()]

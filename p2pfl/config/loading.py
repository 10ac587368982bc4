"""From a file, `--set` options and Python keywords to a checked experiment, and back to a file."""

import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from p2pfl.config.experiment import Experiment
from p2pfl.config.section import suggest
from p2pfl.errors import BadInput

MAX_FILE_BYTES = 2**24
PYTHON_OBJECT = "<a Python object>"
# The digits are few, so the default experiment takes more steps on them than a real data set would need.
DEFAULT_EXPERIMENT = {"train.epochs": 10, "train.batch_size": 8, "rounds": 30}
# `topology = "ring"` is short for a table with this one key.
_MAIN_KEY = {"data": "source"} | dict.fromkeys(
    ("model", "topology", "protocol", "algorithm", "attack", "defence"), "name"
)
_PATH_KEYS = re.compile(
    r"data\.(source|test)|(model|topology|algorithm|attack)\.name|train\.loss|model\.trained"
    r"|faults\.\d+\.(file|kind)"
)


def load(file: str | Path | None, settings: Iterable[tuple[str, Any]] = ()) -> Experiment:
    """The experiment in `file`, or the default one, with dotted keys set on top."""
    settings = [(key, _as_table(key, value)) for key, value in settings]
    tables: dict[str, Any] = {}
    if file is not None:
        tables = {key: _as_table(key, value) for key, value in read_toml(Path(file)).items()}
    elif not any(key == "data.source" or (key == "data" and "source" in value) for key, value in settings):
        settings = [*DEFAULT_EXPERIMENT.items(), *settings]
    for key, value in settings:
        _assign(tables, key, _from_here(key, value) if file else value)
    try:
        experiment = Experiment.model_validate(
            tables, context={"folder": file and Path(file).resolve().parent}
        )
    except ValidationError as error:
        raise BadInput(explain(error)) from None
    if experiment.train.optimizer != "sgd" and "lr" not in experiment.train.model_fields_set:
        experiment = experiment.replace("train", lr=0.001)
    if experiment.model.name == "secureboost":  # a round builds one tree
        experiment = experiment.model_copy(update={"rounds": experiment.model.trees})
    if experiment.model.trained:
        experiment = experiment.model_copy(update={"rounds": 1})
    # Only a partition that is skewed by label has any use for the labels.
    if experiment.model.name == "kmeans" and experiment.data.partition not in ("dirichlet", "classes"):
        experiment = experiment.replace("data", task="clustering")
    if experiment.train.patience and not experiment.data.validation:
        experiment = experiment.replace("data", validation=0.1)
    return experiment


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise BadInput(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB, so it is no experiment file")
        return _lower_keys(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    except BadInput:
        raise
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not TOML in UTF-8: {error}") from None


def parse_setting(text: str) -> tuple[str, Any]:
    """`KEY=VALUE`, where the value is TOML or else a bare word."""
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise BadInput(f"--set takes KEY=VALUE, not {text!r}")
    return key.strip().lower(), parse_value(value)


def parse_value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except ValueError, RecursionError:
        return text.strip()


def plain(value: Any) -> Any:
    """Settings as data that TOML can hold. An object passed from Python is marked as one."""
    if isinstance(value, BaseModel):
        value = dict(value)
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value if isinstance(value, str | int | float) else PYTHON_OBJECT


def explain(error: ValidationError, *table: str) -> str:
    """The first mistake. Of the forms that a key accepts, the one that the value came closest to."""
    errors = error.errors()
    keys = [[str(part) for part in each["loc"] if _is_key(part)] for each in errors]
    rivals = [pair for pair in zip(keys, errors, strict=True) if pair[0][: len(keys[0])] == keys[0]]
    key, first = max(rivals, key=lambda pair: (len(pair[0]), not pair[1]["type"].endswith("_type")))
    if first["type"] == "value_error":
        problem = str(first["ctx"]["error"])
    elif first["type"] == "literal_error" and isinstance(first["input"], str):
        choices = re.findall(r"'(.*?)'", first["ctx"]["expected"])
        problem = f"unknown value {first['input']!r}; {suggest(first['input'], choices)}"
    elif first["type"] == "model_type":
        problem = f"should be a table of settings, not {first['input']!r:.60}"
    else:
        problem = f"{first['msg'].removeprefix('Input ')}, not {first['input']!r:.60}"
    where = ".".join([*table, *key])
    return f"{where}: {problem}" if where else problem


def _is_key(part: str | int) -> bool:
    """Pydantic also puts in an error's location the name of the type that it tried."""
    return isinstance(part, int) or (part.isidentifier() and part not in ("int", "float", "str"))


def _as_table(key: str, value: Any) -> Any:
    if isinstance(value, BaseModel):
        return {name: getattr(value, name) for name in value.model_fields_set}
    if key in _MAIN_KEY and not isinstance(value, dict):
        return {_MAIN_KEY[key]: value}
    if key == "faults" and isinstance(value, list | tuple | dict):
        faults = [value] if isinstance(value, dict) else value
        return [{"kind": fault} if callable(fault) else _as_table("", fault) for fault in faults]
    return value


def _lower_keys(value: Any) -> Any:
    if isinstance(value, list):
        return [_lower_keys(item) for item in value]
    if not isinstance(value, dict):
        return value
    lowered = {key.lower(): item if key == "metrics" else _lower_keys(item) for key, item in value.items()}
    if len(lowered) < len(value):
        raise BadInput(f"two of the keys {', '.join(value)} differ only in letter case")
    return lowered


def _from_here(key: str, value: Any) -> Any:
    """A path given beside the file starts from the current folder, as the shell completed it."""
    if isinstance(value, dict):
        return {name: _from_here(f"{key}.{name}", item) for name, item in value.items()}
    if _PATH_KEYS.fullmatch(key):
        if isinstance(value, list):
            return [_from_here(key, item) for item in value]
        if isinstance(value, str | Path) and re.search(r"[./]", str(value)):
            here = Path(os.path.expanduser(value)).absolute()
            pattern = re.sub(r"(?<=\.py):\w+$", "", str(here.relative_to(here.anchor)))
            if any(Path(here.anchor).glob(pattern)):
                return str(here)
    return value


def _assign(tables: dict[str, Any], key: str, value: Any) -> None:
    """Tables are merged, and whatever is changed is copied first: it may be the caller's own dict."""
    holder: Any = tables
    *path, last = key.split(".")
    for depth, part in enumerate(path):
        slot = _slot(holder, part, key)
        inner = holder[slot] if isinstance(holder, list) else holder.get(slot)
        if inner is None:
            inner = [] if [*path, last][depth + 1].isdecimal() else {}
        if not isinstance(inner, dict | list):
            raise BadInput(f"cannot set {key}: {part} is not a table or a list")
        holder[slot] = inner.copy()
        holder = holder[slot]
    slot = _slot(holder, last, key)
    old = holder.get(slot) if isinstance(holder, dict) else None
    holder[slot] = old | value if isinstance(old, dict) and isinstance(value, dict) else value


def _slot(holder: dict[str, Any] | list[Any], part: str, key: str) -> Any:
    if isinstance(holder, dict):
        return part
    if not part.isdecimal() or int(part) > len(holder):
        raise BadInput(f"cannot set {key}: {part!r} is not a position in a list of {len(holder)}")
    if int(part) == len(holder):
        holder.append({})
    return int(part)

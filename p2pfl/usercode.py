"""Loads `code.py:name` references, and describes exceptions that the user's code raised."""

import copy
import functools
import importlib.util
import re
import sys
import sysconfig
import traceback
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from p2pfl.errors import BadInput

REFERENCE = re.compile(r"(?P<file>.+\.py):(?P<name>\w+)")
_NOT_THE_USERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib")),
    *(f"{Path(__file__).parent.with_name(package)}/" for package in ("p2pfl", "gossip", "topologies")),
    "<frozen",
)


def is_reference(value: object) -> bool:
    return isinstance(value, str) and REFERENCE.fullmatch(value) is not None


def resolve(value: Any) -> Any:
    """The object that a `code.py:name` reference names. Any other value is returned as it is."""
    if not is_reference(value):
        return value
    file, name = value.rsplit(":", 1)
    path = Path(file).resolve()
    if not path.is_file():
        raise BadInput(f"{value}: there is no file {path}")
    module = _execute(path, path.stat().st_mtime_ns)
    if not hasattr(module, name):
        raise BadInput(f"{path} does not define {name!r}")
    return getattr(module, name)


def any_loaded() -> bool:
    return _execute.cache_info().misses > 0


def instance[Base](
    key: str, name: Any, built_in: Mapping[str, type[Base]], base: type[Base], public: str
) -> Base:
    """From a built-in name, a reference, a class or an object. Users import `base` from `public`."""
    chosen = resolve(name)
    chosen = built_in.get(chosen) if isinstance(chosen, str) else chosen
    try:
        # A user's object may serve several runs, so each gets a copy to put its settings on.
        made = chosen() if isinstance(chosen, type) else copy.copy(chosen)
    except Exception as error:
        raise BadInput(f"{key}: {describe(error)}") from error
    if not isinstance(made, base):
        raise BadInput(f"{key}: {name} must derive from {public}.{base.__name__}")
    return made


def describe(error: BaseException) -> str:
    """One line: the exception, and the innermost line of the user's own code that it passed through."""
    text = " ".join(f"{type(error).__name__}: {error}".split())
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(_NOT_THE_USERS) and frame.name != "main":
            return f"{text} ({frame.filename}, line {frame.lineno}, in {frame.name})"
    return text


@functools.cache
def _execute(path: Path, modified_ns: int) -> ModuleType:
    """Runs the file once per version of it, so that a notebook sees an edit."""
    spec = importlib.util.spec_from_file_location(f"_p2pfl_user_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # As under `python code.py`, the file may import its neighbours.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise BadInput(f"{path} could not be loaded: {describe(error)}") from error
    return module

"""What every table of the experiment file has in common."""

import difflib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, ValidationInfo, model_validator

from p2pfl.usercode import is_reference


class Section(BaseModel):
    """A table of settings. The docstring under each field is its entry in docs/settings.md."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        arbitrary_types_allowed=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, dict):
            for key in values:
                if key not in cls.model_fields:
                    raise ValueError(f"unknown key {key!r}; {suggest(key, cls.model_fields)}")
            return {key: _as_listed(value, cls.model_fields[key].annotation) for key, value in values.items()}
        return values


def _as_listed(value: Any, annotation: Any) -> Any:
    """A choice may be written in any letter case."""
    if not isinstance(value, str):
        return value
    choices = [choice for option in (annotation, *get_args(annotation)) for choice in get_args(option)]
    return value.lower() if value.lower() in choices else value


def suggest(word: object, known: Iterable[str]) -> str:
    """The end of a message about a word that is not one of `known`."""
    known = list(known)
    nearest = difflib.get_close_matches(str(word).lower(), known, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(known)}"


def anchored(path: str | Path, info: ValidationInfo) -> str:
    """A path, glob or `code.py:name` made absolute, starting from the experiment file's folder."""
    folder = (info.context or {}).get("folder") or Path.cwd()
    return str(folder / os.path.expanduser(path))


def built_in_or_own(
    name: Any, info: ValidationInfo, what: str, known: Iterable[str], spelled: Callable[[str], str], own: bool
) -> Any:
    """A built-in name in its one spelling, a `code.py:name`, or the user's `own` object."""
    if is_reference(name):
        return anchored(name, info)
    if own:
        return name
    if isinstance(name, str) and spelled(name) in known:
        return spelled(name)
    raise ValueError(f"unknown {what} {name!r}; {suggest(name, (*known, 'code.py:name'))}")

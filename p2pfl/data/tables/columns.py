"""Named columns, and whether each holds numbers or text."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gossip.learner import Array
from p2pfl.config.data import Data
from p2pfl.config.section import suggest
from p2pfl.data.tables import cells
from p2pfl.data.tables.cells import name_key, spelled, tidy, value_key
from p2pfl.errors import BadInput

Raw = str | Array
"""A column as read: its cells joined by NUL, which takes a tenth of a list's memory, or numbers."""


@dataclass(frozen=True)
class Column:
    name: str
    values: Array
    """Float64 with NaN where missing; or, if there are `texts`, positions in them with -1 where missing."""
    texts: list[str] | None = None

    def coded(self) -> tuple[list[str], Array]:
        """The distinct values as text, and each row's position among them, or -1."""
        if self.texts is not None:
            return self.texts, self.values
        distinct = np.unique(self.values[~np.isnan(self.values)])
        codes = np.where(np.isnan(self.values), -1, distinct.searchsorted(self.values))
        return [spelled(value) for value in distinct.tolist()], codes

    def strings(self) -> list[str]:
        """Each row's value as text, empty where it is missing."""
        texts, codes = self.coded()
        return np.array([*texts, ""], object)[codes].tolist()


@dataclass(frozen=True)
class Table:
    name: str
    """What a message calls it."""
    columns: dict[str, Column]
    """By `name_key`, in the file's order."""
    rows: int
    keys: frozenset[str] = frozenset()
    """Those of the ignored columns too."""

    def find(self, name: str | None) -> Column | None:
        return None if name is None else self.columns.get(name_key(name))

    def column(self, name: str, purpose: str) -> Column:
        if (column := self.find(name)) is None:
            names = [column.name for column in self.columns.values()][:50]
            raise BadInput(f"{self.name} has no column {name!r} ({purpose}); {suggest(name, names)}")
        return column

    def numbers(self, column: Column) -> Array:
        """The values of a column that must hold numbers."""
        if column.texts is None:
            return column.values
        filled = [code for code, text in enumerate(column.texts) if text.casefold() not in cells.NO_NUMBER]
        if not filled:
            return np.full(self.rows, np.nan)
        words = [code for code in filled if not _is_finite(column.texts[code])] or filled
        row = int(np.isin(column.values, words).argmax())
        raise BadInput(
            f"{self.name}: column {column.name!r} should hold numbers, but row {row + 1} has "
            f"{column.texts[column.values[row]]!r:.60}; correct it, add it to data.missing, or name the "
            "column in data.categories or data.ignore"
        )


def typed_table(
    path: Path, settings: Data, raws: Iterable[tuple[str, Raw]], mark: str | None, usual_mark: str | None
) -> Table:
    ignored = set(map(name_key, settings.ignore))
    categorical = set(map(name_key, settings.categories))
    columns: dict[str, Column] = {}
    keys = set()
    for name, raw in raws:
        name, key = tidy(name), name_key(name)
        keys.add(key)
        # A column without a name is a saved index, or what a trailing separator leaves.
        if not key or key in ignored or re.fullmatch(r"unnamed:\d+|indexlevel\d+", key):
            continue
        if key in columns:
            raise BadInput(f"{path} has two columns named {name!r}; rename one")
        if key == name_key(settings.id or "") and isinstance(raw, str):
            columns[key] = _text_column(name, *_distinct(raw), lambda text: not text)
            continue
        markers = settings.missing
        if isinstance(markers, dict):
            markers = {name_key(each): values for each, values in markers.items()}.get(key, [])
        columns[key] = _typed(path, name, raw, markers, mark, usual_mark, key in categorical)
    if not columns:
        raise BadInput(f"{path} has no columns to read")
    return Table(str(path), columns, len(next(iter(columns.values())).values), frozenset(keys))


def _typed(
    path: Path,
    name: str,
    raw: Raw,
    markers: list[Any],
    mark: str | None,
    usual_mark: str | None,
    as_text: bool,
) -> Column:
    values = None if as_text else _plain_numbers(raw, mark) if isinstance(raw, str) else raw
    if values is None or np.isinf(values).any():
        texts, codes = _distinct(raw if isinstance(raw, str) else "\0".join(map(str, raw)))
        missing = cells.MISSING | set(map(value_key, markers))

        def is_missing(text: str) -> bool:
            return text.casefold() in missing or (bool(markers) and value_key(text) in missing)

        numerals = ["" if text.casefold() in cells.NO_NUMBER or is_missing(text) else text for text in texts]
        # With no number among them, "none" and "-" may be categories.
        as_text = as_text or (not any(numerals) and not all(map(is_missing, texts)))
        parsed = None if as_text else _numbers(f"{path}: column {name!r}", numerals, mark, usual_mark)
        if parsed is None:
            return _text_column(name, texts, codes, is_missing)
        values = parsed[codes]
    absent = [number for marker in markers if (number := cells.number(spelled(marker), ".")) is not None]
    return Column(name, np.where(np.isin(values, absent), np.nan, values) if absent else values)


def _plain_numbers(raw: str, mark: str | None) -> Array | None:
    """The common case, at the speed of `float`."""
    if "_" in raw or (mark != "." and "." in raw):
        return None
    texts = (raw.replace(",", ".") if mark == "," else raw).split("\0")
    as_nan = dict.fromkeys(("", "?", "NA"), "nan")
    try:
        return np.fromiter(map(float, map(as_nan.get, texts, texts, strict=True)), np.float64, len(texts))
    except ValueError:
        return None


def _numbers(where: str, texts: list[str], mark: str | None, usual_mark: str | None) -> Array | None:
    """None unless every text is empty or a finite number."""
    if not all(_is_finite(text) for text in texts if text):
        return None
    proven = cells.decimal_marks(texts)
    if len(proven) > 1:
        raise BadInput(f"{where} has both decimal points and decimal commas; write its numbers one way")
    mark = proven.pop() if proven else mark
    for text in texts if mark is None else ():
        if "," in text or ("." in text and usual_mark is None):
            raise BadInput(
                f'{where} has {text}, which may be a fraction or thousands; set data.decimal to "." or ","'
            )
    return np.array([cells.number(text, mark or ".") if text else math.nan for text in texts], np.float64)


def _is_finite(text: str) -> bool:
    numbers = (cells.number(text, mark) for mark in ".,")
    return any(number is not None and math.isfinite(number) for number in numbers)


def _distinct(raw: str) -> tuple[list[str], Array]:
    texts = raw.split("\0")
    code_of: dict[str, int] = defaultdict(itertools.count().__next__)
    codes = np.fromiter(map(code_of.__getitem__, texts), np.int32, len(texts))
    return list(map(tidy, code_of)), codes


def _text_column(name: str, texts: list[str], codes: Array, is_missing: Callable[[str], bool]) -> Column:
    code_of: dict[str, int] = defaultdict(itertools.count().__next__)
    recoded = np.array([-1 if is_missing(text) else code_of[text] for text in texts], np.int32)
    return Column(name, recoded[codes], list(code_of))

"""CSV files. What a user typed stays text when a spreadsheet opens them."""

import csv
import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from p2pfl.report.folder import replacing

Row = dict[str, Any]
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


class Table:
    """A file of numbers that grows as a run goes."""

    def __init__(self, path: Path, columns: Iterable[str]) -> None:
        self._path = path
        self._columns = dict.fromkeys(columns)

    def append(self, rows: list[Row]) -> None:
        """A column that is new makes the file be written again, which happens once or twice in a run."""
        before = len(self._columns)
        self._columns |= {
            name: None for row in rows if not row.keys() <= self._columns.keys() for name in row
        }
        if len(self._columns) > before or not self._path.exists():
            empty_cells = "," * (len(self._columns) - before)
            self._rewrite(f"{line.rstrip()}{empty_cells}\r\n" for line in self._body())
        with self._path.open("a", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(map(row.get, self._columns) for row in rows)

    def keep_until(self, round: int) -> None:
        """For a table whose first column is the round."""
        if self._path.exists():
            with self._path.open(encoding="utf-8", newline="") as file:
                self._columns |= dict.fromkeys(_header(csv.reader(file)))
        self._rewrite(line for line in self._body() if int(line.partition(",")[0]) <= round)

    def _body(self) -> Iterator[str]:
        """Line by line and unparsed, since a large run has millions of rows."""
        if self._path.exists():
            with self._path.open(encoding="utf-8", newline="") as file:
                _header(csv.reader(file))
                yield from (line for line in file if line.endswith("\n"))

    def _rewrite(self, body: Iterable[str]) -> None:
        with replacing(self._path) as file:
            file.write(_encoded([self._columns]))
            file.writelines(map(str.encode, body))


def write(path: Path, columns: Iterable[str], rows: Iterable[Row]) -> None:
    columns = list(columns)
    with replacing(path) as file:
        file.write(_encoded([columns, *(map(row.get, columns) for row in rows)]))


def read(path: Path) -> list[Row]:
    """Rows of numbers, with None for an empty cell. A last line that a crash cut short is left out."""
    lines = csv.reader(path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else [])
    columns = _header(lines)
    return [dict(zip(columns, map(_number, line), strict=False)) for line in lines]


def brief(value: float | None) -> str:
    """A number as people read it."""
    if value is None:
        return "–"
    if abs(value) >= 1e15 or 0 < abs(value) < 1e-4:
        return f"{value:.2e}"
    if abs(value) >= 1000 or value % 1 == 0:
        return f"{value:,.0f}"
    return f"{value:.4f}" if abs(value) < 10 else f"{value:.1f}"


def _header(lines: Iterator[list[str]]) -> list[str]:
    return [column.removeprefix("'") for column in next(lines, [])]


def _encoded(lines: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(map(inert, line) for line in lines)
    return text.getvalue().encode()


def inert(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell


def _number(cell: str) -> int | float | None:
    return None if not cell else int(cell) if cell.isdecimal() else float(cell)

"""The rows of a text file or a workbook as lists of text, and where the table starts among them."""

import csv
import gzip
import itertools
import re
import statistics
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from p2pfl.capacity import memory_bytes
from p2pfl.data.tables.cells import is_number, name_key, spelled, tidy
from p2pfl.errors import BadInput

Row = list[str]
HEAD_ROWS = 200
"""The separator, the header and the decimal mark are judged from this many rows."""
_TITLE_ROWS = 50
_MAX_LINE = 2**24


def text_rows(path: Path, expected: set[str]) -> tuple[str, Iterator[Row]]:
    """The separator and the rows."""
    lines = _lines(path)
    head = list(itertools.islice(lines, HEAD_ROWS))
    fits = {candidate: _fit(head, candidate, expected) for candidate in "\t;,|"}
    separator = max(fits, key=fits.__getitem__)
    if fits[separator] == (0, 0) and ".csv" not in path.name.lower():
        separator = " "
    return separator, _records(path, itertools.chain(head, lines), separator)


def _lines(path: Path) -> Iterator[str]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    room = memory_bytes() // 4
    with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
        try:
            while line := file.readline(_MAX_LINE):
                room -= len(line)
                if len(line) == _MAX_LINE or room < 0:
                    limit = "a quarter of this machine's memory" if room < 0 else "16 MiB in one line"
                    raise BadInput(f"{path} holds more than {limit}, the limit for a table")
                yield line.replace("\0", "")
        except UnicodeDecodeError:
            raise BadInput(f'{path} is not text in UTF-8; save it as "CSV UTF-8"') from None


def _fit(lines: list[str], separator: str, expected: set[str]) -> tuple[int, int]:
    """How many expected names it cuts out of one line, and how many lines it cuts into equally many cells."""
    rows = [row for row in csv.reader(lines, delimiter=separator, skipinitialspace=True) if len(row) > 1]
    named = max((len(expected & _keys(row)) for row in rows[:_TITLE_ROWS]), default=0)
    return named, max(Counter(map(len, rows)).values(), default=0)


def _records(path: Path, lines: Iterable[str], separator: str) -> Iterator[Row]:
    # Strict, since an unclosed quote would otherwise swallow the rest of the file as one cell.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    whole_lines = 0
    try:
        for row in reader:
            whole_lines = reader.line_num
            yield row
    except csv.Error as error:
        raise BadInput(f"{path}, line {whole_lines + 1}: check the quotes in this row ({error})") from None


def sheet_rows(path: Path, expected: set[str]) -> Iterator[Row]:
    """Of the one sheet that names an expected column, or else of the only one that holds anything."""
    from python_calamine import CalamineWorkbook

    _check_extent(path)
    with CalamineWorkbook.from_path(path) as book:
        every = (book.get_sheet_by_name(name, load_merged_cells=False) for name in book.sheet_names)
        sheets = [sheet for sheet in every if sheet.height]
    if len(sheets) > 1:
        found = [len(expected & _keys(*sheet.to_python(nrows=_TITLE_ROWS))) for sheet in sheets]
        sheets = [sheet for sheet, count in zip(sheets, found, strict=True) if count == max(found)]
    if len(sheets) > 1:
        names = ", ".join(repr(sheet.name) for sheet in sheets)
        raise BadInput(f"{path} has a table in each of the sheets {names}; save the one to use on its own")
    for sheet in sheets:
        for row in sheet.to_python(skip_empty_area=False):
            yield [cell.replace("\0", "") if isinstance(cell, str) else spelled(cell) for cell in row]


def _check_extent(path: Path) -> None:
    """The library fills a sheet's whole rectangle, so one stray cell far away would abort the process."""
    room = memory_bytes() // 4
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > room:
            raise BadInput(f"{path} unpacks to over a quarter of this machine's memory; save it as CSV")
        for member in archive.namelist():
            if "worksheets/" in member and member.endswith(".xml"):
                xml = archive.read(member)
                used = re.findall(rb"""\br=["']([A-Z]+)(\d+)["'][^>/]*>""", xml) or [(b"A", b"1")]
                letters = max({cell[0] for cell in used}, key=lambda name: (len(name), name))
                width = sum((letter - 64) * 26**place for place, letter in enumerate(reversed(letters)))
                height = max(int(cell[1]) for cell in used)
                if width * height * 64 > room:
                    raise BadInput(
                        f"{path} has cells as far out as {letters.decode()}{height}; delete the stray ones"
                    )


def header_of(head: list[Row], expected: set[str]) -> int | None:
    """The position of the row of column names. Titles above it fill fewer cells, and name nothing."""
    typical = statistics.median_low(len(_filled(row)) for row in head)
    best, best_score = None, (0, 0)
    for position, row in enumerate(head[:_TITLE_ROWS]):
        filled = _filled(row)
        if 2 * len(filled) <= typical:
            continue
        named = len(expected & _keys([cell for cell in filled if not is_number(cell)]))
        if named or not any(map(is_number, filled)):
            if (named, len(filled)) > best_score:
                best, best_score = position, (named, len(filled))
        elif position == 0 and expected & _keys(row) and len(set(filled)) == len(filled):
            return 0  # names that are numbers, as pandas gives the columns of an array
        elif len(filled) >= typical:
            break
    return best


def first_record(head: list[Row]) -> int:
    """Where the rows start in a file that has no header."""
    typical = statistics.median_low(len(_filled(row)) for row in head)
    for position, filled in enumerate(map(_filled, head)):
        if 2 * len(filled) > typical or any(map(is_number, filled)):
            return position
    return 0


def _filled(row: Row) -> Row:
    return [cell for cell in map(tidy, row) if cell]


def _keys(*rows: Iterable[object]) -> set[str]:
    return {name_key(str(cell)) for row in rows for cell in row}

import csv

from hypothesis import given
from hypothesis import strategies as st

from p2pfl.report.table import Table

NAMES = st.sampled_from(["loss", "a,b", 'say "x"', "two\nlines", "é"])
FIGURES = st.dictionaries(NAMES, st.floats(allow_nan=False))


@given(st.lists(FIGURES, min_size=1, max_size=6), st.integers(0, 6), FIGURES)
def test_a_table_keeps_its_cells_as_it_widens_and_is_rewound(tmp_path_factory, figures, kept, later):
    path = tmp_path_factory.mktemp("table") / "table.csv"
    rows, table = [{"round": round} | each for round, each in enumerate(figures, 1)], Table(path, ["round"])
    for row in rows:
        table.append([row])
    with path.open("a") as file:
        file.write("1,0.2")  # a crash cut this line short
    resumed = Table(path, ["round"])
    resumed.keep_until(kept)
    resumed.append([{"round": 9} | later])
    with path.open(encoding="utf-8", newline="") as file:
        found = list(csv.DictReader(file))
    assert not any(None in (*row, *row.values()) for row in found)
    cells = [{name: float(cell) for name, cell in row.items() if cell} for row in found]
    assert cells == [*rows[:kept], {"round": 9} | later]

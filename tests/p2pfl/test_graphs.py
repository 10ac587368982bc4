import networkx as nx
import pytest
from pydantic import ValidationError

from p2pfl.config.topology import Topology
from p2pfl.errors import BadInput
from p2pfl.graphs import build_graph, given_graph


@pytest.mark.parametrize(("nodes", "degree"), [(1, 0), (2, 1), (4, 3), (5, 4), (17, 4)])
def test_the_default_degree_shrinks_to_fit(nodes, degree):
    assert {d for _, d in build_graph(Topology(), nodes, 0).degree} == {degree}


def test_files_and_code_are_relative_to_the_experiment(tmp_path):
    (tmp_path / "lab.csv").write_text("a,b\nb,c\n")
    (tmp_path / "mine.py").write_text("import networkx as nx\ndef wheel(n): return nx.wheel_graph(n)\n")
    file, code = (
        Topology.model_validate({"name": name}, context={"folder": tmp_path})
        for name in ("lab.csv", "mine.py:wheel")
    )
    assert len(given_graph(file)) == 3
    assert given_graph(code) is None
    assert build_graph(code, 7, 0).degree[0] == 6


def test_graphs_and_functions_that_fix_their_size():
    assert given_graph(Topology(name="Ring")) is None
    assert len(given_graph(Topology(name=nx.petersen_graph))) == 10
    assert given_graph(Topology(name=nx.grid_2d_graph(2, 3))).nodes[4]["label"] == (1, 1)
    assert len(build_graph(Topology(name=nx.cycle_graph), 5, 0)) == 5


def test_a_functions_annotations_are_never_evaluated():
    def star(n: int) -> OnlyForTypeCheckers:  # noqa: F821
        return nx.star_graph(n - 1)

    assert build_graph(Topology(name=star), 5, 0).degree[0] == 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"degree": 4}, "degree 4 needs"),
        ({"name": nx.petersen_graph()}, "10 nodes but the run has 4"),
        ({"name": nx.empty_graph(4)}, "not connected"),
        ({"name": "missing.gml"}, "cannot read"),
        ({"name": lambda: [(0, 1)]}, "expected a networkx graph"),
        ({"name": lambda n: 1 / 0}, "ZeroDivisionError.*test_graphs.py"),
    ],
)
def test_bad_topologies(settings, message):
    with pytest.raises(BadInput, match=f"^topology: .*{message}"):
        build_graph(Topology(**settings), 4, 0)


def test_a_mistyped_family_gets_a_suggestion():
    with pytest.raises(ValidationError, match="did you mean 'torus'"):
        Topology(name="tourus")

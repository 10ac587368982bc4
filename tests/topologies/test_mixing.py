import math

import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from topologies import FAMILIES
from topologies.families import build_family
from topologies.spectra import spectral_gap
from topologies.weights import edge_weight, mixing_matrix


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.integers(0, 50), min_size=8, max_size=8), st.sets(st.integers(0, 7)), st.integers(0, 99))
def test_the_matrix_is_what_nodes_compute_and_keeps_the_weighted_mean(rows, alive, seed):
    graph = build_family("erdos-renyi", 8, seed)
    live = graph.subgraph(alive)
    totals = {node: rows[node] + sum(rows[other] for other in live[node]) for node in live}
    expected = np.eye(8)
    for i in live:
        for j in live[i]:
            expected[i, j] = edge_weight(rows[j], totals[i], totals[j])
            expected[i, i] -= expected[i, j]
    matrix = mixing_matrix(live, rows).toarray()
    np.testing.assert_allclose(matrix, expected, atol=1e-12)
    np.testing.assert_allclose(rows @ matrix, rows, atol=1e-9)
    assert matrix.min() > -1e-12


def test_a_complete_graph_is_fedavg():
    np.testing.assert_allclose(
        mixing_matrix(nx.complete_graph(3), [1, 2, 7]).toarray(), [[0.1, 0.2, 0.7]] * 3
    )


def test_push_sum_splits_by_the_receivers_rows():
    matrix = mixing_matrix(nx.cycle_graph(3, nx.DiGraph), [1, 3, 6]).toarray()
    np.testing.assert_allclose(matrix, [[1 / 4, 0, 1 / 7], [3 / 4, 1 / 3, 0], [0, 2 / 3, 6 / 7]])


@pytest.mark.parametrize("nodes", [16, 256])
@pytest.mark.parametrize("family", FAMILIES)
def test_gap_matches_dense_eigenvalues(family, nodes):
    graph, rows = build_family(family, nodes), np.random.default_rng(0).integers(1, 300, nodes)
    moduli = np.sort(np.abs(np.linalg.eigvals(mixing_matrix(graph, rows).toarray())))
    assert spectral_gap(graph, rows) == pytest.approx(1 - moduli[-2], rel=1e-5)


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("ring", 2 / 3 * (1 - math.cos(2 * math.pi / 10_000))),
        ("directed-ring", 1 - math.cos(math.pi / 10_000)),
        ("star", 1 / 10_000),
    ],
)
def test_gap_of_ten_thousand_nodes_matches_the_formula(family, expected):
    assert spectral_gap(build_family(family, 10_000)) == pytest.approx(expected, rel=1e-4)


def test_a_negative_eigenvalue_can_decide():
    assert spectral_gap(nx.complete_bipartite_graph(120, 120)) == pytest.approx(2 / 121)


def test_gap_of_what_is_left():
    ring = nx.cycle_graph(6)
    assert spectral_gap(ring.subgraph([0, 1, 3, 4])) == 0
    assert spectral_gap(ring.subgraph([2, 3, 4])) == pytest.approx(spectral_gap(nx.path_graph(3)))
    assert spectral_gap(ring.subgraph([4])) == 1
    assert spectral_gap(nx.path_graph(3), [5, 0, 5]) == 0

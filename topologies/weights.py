"""Mixing weights that keep the sample-weighted mean.

With n_i the rows of node i, and S_i the rows of i and its neighbours, W_ij = n_j / max(S_i, S_j), and the
rest of the row stays on the diagonal. That is Metropolis for equal counts and FedAvg on a complete graph.
"""

from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import networkx as nx
    from scipy.sparse import csr_array


def edge_weight(their_rows: float, my_total: float, their_total: float) -> float:
    """The weight that a node gives to one neighbour's model."""
    total = my_total if my_total > their_total else their_total
    return their_rows / total if total else 0.0


def mixing_matrix(graph: nx.Graph, rows: Sequence[float] | np.ndarray) -> csr_array:
    """W of `X ← W · X`, indexed by node. A node that is not in the graph keeps its model.

    For a digraph it is the push-sum matrix, whose columns sum to 1: a node splits what it has between
    itself and its out-neighbours, in proportion to their rows.
    """
    from scipy.sparse import csr_array, diags_array

    counts = np.asarray(rows, dtype=float)
    size = len(counts)
    tails, heads = arcs(graph)
    totals = counts + np.bincount(tails, counts[heads], size)
    divisors = totals[tails] if graph.is_directed() else np.maximum(totals[tails], totals[heads])
    weights = np.divide(counts[heads], divisors, out=np.zeros(len(heads)), where=divisors > 0)
    matrix = csr_array((weights, (tails, heads)), shape=(size, size))
    matrix = matrix + diags_array(1 - np.bincount(tails, weights, size).astype(float))
    return (matrix.T if graph.is_directed() else matrix).tocsr()


def arcs(graph: nx.Graph) -> tuple[np.ndarray, np.ndarray]:
    """The tail and head of every link; an undirected link appears in both directions."""
    adjacency = dict(graph.adjacency())
    tails = np.repeat(np.fromiter(adjacency, np.int32), [len(heads) for heads in adjacency.values()])
    return tails, np.fromiter(chain.from_iterable(adjacency.values()), np.int32)

"""The spectral gap: the share of the nodes' disagreement that a round of mixing removes, at worst."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import networkx as nx
import numpy as np

from topologies.weights import mixing_matrix

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Operator = Callable[[np.ndarray], np.ndarray]

_DENSE_NODES = 200
_LANCZOS_STEPS = 4000
_RESTARTS = 150
_SHIFT = 1 + 1e-10


def spectral_gap(graph: nx.Graph, rows: Sequence[float] | np.ndarray | None = None) -> float:
    """1 minus the second largest modulus among the eigenvalues of the mixing matrix; 0 if disconnected.

    `rows` is indexed by node, and equal by default. Nodes without rows carry nothing, so they are left out.
    The result is NaN should the eigenvalue solvers fail to settle, since a run need not end for that.
    """
    from scipy.sparse import diags_array
    from scipy.sparse.csgraph import connected_components

    counts = np.ones(max(graph, default=0) + 1) if rows is None else np.asarray(rows, dtype=float)
    carriers = [node for node in sorted(graph) if counts[node] > 0]
    if len(carriers) <= 1:
        return float(len(carriers))
    matrix = mixing_matrix(graph, counts)[carriers][:, carriers]
    if connected_components(matrix, connection="strong", return_labels=False) > 1:
        return 0.0
    symmetric = not graph.is_directed()
    steady = np.ones(len(carriers))  # the left eigenvector of the eigenvalue 1
    if symmetric:
        # n_i W_ij = n_j W_ji, so this similar matrix is symmetric.
        steady = np.sqrt(counts[carriers])
        matrix = diags_array(steady) @ matrix @ diags_array(1 / steady)
    modulus = _second_modulus(matrix, steady / np.linalg.norm(steady), symmetric)
    # The last digits depend on how many threads BLAS has.
    return round(1 - min(modulus, 1.0), 13)


def _second_modulus(matrix: csr_array, steady: np.ndarray, symmetric: bool) -> float:
    size = len(steady)
    if size <= _DENSE_NODES:
        deflated = matrix.toarray() - np.outer(steady, steady)
        return float(np.abs(np.linalg.eigvalsh(deflated) if symmetric else np.linalg.eigvals(deflated)).max())

    from scipy.sparse import eye_array
    from scipy.sparse.linalg import splu

    def deflate(vector: np.ndarray) -> np.ndarray:
        return vector - steady * np.einsum("i,i", steady, vector)

    start = deflate(np.random.default_rng(0).standard_normal(size))
    if np.abs(matrix @ start).max() < 1e-12:
        return 0.0  # one round gives the exact mean, so there is nothing to iterate on
    if symmetric:
        modulus = _lanczos(lambda x: deflate(matrix @ x), start)
    else:
        found = _arnoldi(lambda x: deflate(matrix @ x), start, 1, tol=1e-7, maxiter=_RESTARTS)
        modulus = None if found is None else float(abs(found[0]))
    if modulus is not None:
        return modulus
    # The eigenvalues crowd near 1, as a ring's do. Such a graph has narrow cuts, so it is cheap to factorise,
    # and 1 / (1 - λ²) spreads them out.
    no_pivoting = {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
    below, above = (
        splu((_SHIFT * eye_array(size) + sign * matrix).tocsc(), **no_pivoting) for sign in (-1, 1)
    )
    spread = _arnoldi(
        lambda x: deflate(below.solve(above.solve(deflate(x)))), start, 6, tol=1e-9, maxiter=_RESTARTS
    )
    return math.nan if spread is None else float(np.sqrt(np.abs(_SHIFT**2 - 1 / spread).max()))


def _lanczos(apply: Operator, start: np.ndarray) -> float | None:
    """The largest modulus of a symmetric operator, or None if it does not settle.

    ARPACK restarts to keep its basis small, and so takes seconds when very unequal shards make the gap
    tiny. The extreme eigenvalues alone need no basis at all.
    """
    from scipy.linalg import eigh_tridiagonal

    alphas: list[float] = []
    betas = [0.0]
    previous, current = np.zeros_like(start), start / np.linalg.norm(start)
    for step in range(1, _LANCZOS_STEPS + 1):
        following = apply(current) - betas[-1] * previous
        alphas.append(np.einsum("i,i", current, following))
        following -= alphas[-1] * current
        betas.append(math.sqrt(np.einsum("i,i", following, following)))
        exhausted = betas[-1] < 1e-12
        if exhausted or step % 100 == 0:
            ends = (
                eigh_tridiagonal(alphas, betas[1:-1], select="i", select_range=(i, i)) for i in (0, step - 1)
            )
            modulus, residual = max((abs(value[0]), betas[-1] * abs(vector[-1, 0])) for value, vector in ends)
            if exhausted or residual < 1e-4 * (1 - modulus):
                return float(modulus)
        previous, current = current, following / betas[-1]
    return None


def _arnoldi(apply: Operator, start: np.ndarray, count: int, **limits: float) -> np.ndarray | None:
    """The `count` eigenvalues of largest modulus, or None if they do not settle."""
    from scipy.sparse.linalg import ArpackNoConvergence, LinearOperator, eigs

    operator = LinearOperator((len(start), len(start)), apply, dtype=float)
    try:
        return eigs(operator, count, v0=start, return_eigenvectors=False, **limits)
    except ArpackNoConvergence:
        return None

"""Describes and draws a graph: the body of `p2pfl topology`."""

import re
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np
from pydantic import ValidationError

from p2pfl.config.loading import explain
from p2pfl.config.topology import Topology
from p2pfl.errors import BadInput
from p2pfl.graphs import build_graph, given_graph
from p2pfl.report.folder import unused
from p2pfl.report.network import first_round
from topologies import family_named
from topologies.layout import positions
from topologies.spectra import spectral_gap

_USUAL_NODES = 16
_FORMATS = (".svg", ".png", ".pdf")
_NAMED_CUT_NODES = 8
_LABELLED_NODES = 100
_DRAWN_LINKS = 50_000
_DIAMETER_WORK = 20_000_000  # links that the searches for the diameter may cross
_NODE, _CUT_NODE, _LINK = "#a6cee3", "#fdae61", "#7f8c99"


def show(spec: str, nodes: int | None, overrides: dict[str, Any], seed: int, out: Path | None) -> None:
    """`spec` is a graph file, `code.py:function` or a family: `ring`, `ring:16`, `grid:nodes=12,width=6`."""
    values = _parse(spec) | overrides
    nodes = _whole_number("nodes", values.pop("nodes", None) if nodes is None else nodes)
    values.pop("nodes", None)
    seed = _whole_number("seed", values.pop("seed", seed)) or 0
    try:
        settings = Topology.model_validate(values)
    except ValidationError as error:
        raise BadInput(explain(error, "topology")) from error
    show_settings(settings, nodes, seed, out, name=Path(spec).name if family_named(values["name"]) else None)


def show_settings(
    settings: Topology, nodes: int | None, seed: int, out: Path | None, name: str | None = None
) -> None:
    """Prints the description, and draws to `out` or else to a new .svg here that is called after `name`."""
    if out is not None:
        _check_format(out)
    graph = given_graph(settings) if nodes is None else None
    if graph is None:
        graph = build_graph(settings, _USUAL_NODES if nodes is None else nodes, seed)
    print(describe(graph), flush=True)
    if out is None:
        name = name or (Path(settings.name).stem if isinstance(settings.name, str) else "topology")
        out = unused(re.sub(r"[^\w.]+", "-", name).strip("-."), ".svg")
    draw(graph, out)
    print(f"{'drawing':<14}{out}")


def describe(graph: nx.Graph) -> str:
    """For a connected graph on the nodes 0..N-1."""
    if "schedule" in graph.graph:
        links = first_round(graph)
        count = f"{links.number_of_edges():,}" + " one-way" * links.is_directed()
        return f"{'nodes':<14}{len(graph):,}\n{'links':<14}{count} in round 1; they change every round"
    directed = graph.is_directed()
    degrees = [len(neighbours) for _, neighbours in graph.adjacency()]
    spread = f"{min(degrees)} to {max(degrees)}, mean {np.mean(degrees):.2f}"
    cut = _cut_nodes(graph)
    named = ", ".join(_title(graph, node) for node in cut[:_NAMED_CUT_NODES])
    more = f" and {len(cut) - _NAMED_CUT_NODES:,} more" if len(cut) > _NAMED_CUT_NODES else ""
    lines = {
        "nodes": f"{len(graph):,}",
        "links": f"{graph.number_of_edges():,}" + (" (one-way)" if directed else ""),
        "out-degree" if directed else "degree": spread if len(set(degrees)) > 1 else degrees[0],
        "diameter": _diameter(graph),
        "spectral gap": f"{spectral_gap(graph):.4g}",
        "cut nodes": (named + more or "none") + (" (ignoring direction)" if directed else ""),
    }
    return "\n".join(f"{name:<14}{value}" for name, value in lines.items())


def draw(graph: nx.Graph, path: Path) -> None:
    _check_format(path)
    from matplotlib.collections import LineCollection
    from matplotlib.figure import Figure

    from p2pfl.report.plot import save

    if "schedule" in graph.graph:
        name, place, cut = f"round 1 of {graph.name or 'graph'}", positions(nx.empty_graph(len(graph))), set()
        graph = first_round(graph)
    else:
        name, place, cut = graph.name or "graph", positions(graph), set(_cut_nodes(graph))
    small = len(graph) <= _LABELLED_NODES
    named = small and any(_title(graph, node) != str(node) for node in graph)
    width, height = np.ptp(place, axis=0) + 1e-9
    side = 11 if named else 7
    figure = Figure(figsize=(side, side * np.clip(height / width, 0.3, 1)))
    axes = figure.add_subplot(aspect="equal", adjustable="datalim")
    axes.set_axis_off()
    area = float(np.clip(12_000 / len(graph), 1.5, 170 if named else 300))
    links = np.array(graph.edges, dtype=int).reshape(-1, 2)
    title = f"{name}: {len(graph):,} nodes, {len(links):,} links"
    if len(links) > _DRAWN_LINKS:
        links = np.random.default_rng(0).choice(links, _DRAWN_LINKS, replace=False)
        title += f" ({_DRAWN_LINKS:,} drawn)"
    if small and len(links) <= 700 and (graph.is_directed() or "width" in graph.graph):
        _draw_arrows(graph, place, axes, area)
    else:
        thickness = float(np.clip(15 / np.sqrt(len(links) + 1), 0.1, 1))
        axes.add_collection(
            LineCollection(
                list(place[links]), colors=_LINK, linewidths=thickness, rasterized=len(links) > 5000
            )
        )
    colours = [_CUT_NODE if node in cut else _NODE if small else "#1f6fb2" for node in range(len(graph))]
    axes.scatter(
        place[:, 0], place[:, 1], s=area, c=colours, linewidths=0, zorder=3, rasterized=len(graph) > 2000
    )
    axes.margins(0.06)
    for node in graph if small else ():
        axes.annotate(str(node), place[node], ha="center", va="center_baseline", size=7)
        if named:
            axes.annotate(
                _label(graph, node), place[node], (0, 8), textcoords="offset points", ha="center", size=7,
                parse_math=False,
            )  # fmt: skip
    axes.set_title(title + ("; cut nodes in orange" if cut else ""), size=10, parse_math=False)
    save(figure, path)


def _draw_arrows(graph: nx.Graph, place: np.ndarray, axes: Any, area: float) -> None:
    """Bends the links that would hide behind others: a torus's wrap-around, and two-way pairs."""
    from matplotlib.patches import FancyArrowPatch

    radius = np.sqrt(area) / 2
    for a, b in graph.edges:
        length = np.linalg.norm(place[a] - place[b])
        bend = 0.1 * graph.has_edge(b, a) if graph.is_directed() else (length > 1.01) * 0.6 / length
        arrow = FancyArrowPatch(
            place[a], place[b], arrowstyle="-|>" if graph.is_directed() else "-", mutation_scale=9,
            connectionstyle=f"arc3,rad={bend}", shrinkA=radius, shrinkB=radius, color=_LINK, linewidth=0.8,
        )  # fmt: skip
        axes.add_patch(arrow)


def _parse(spec: str) -> dict[str, Any]:
    name, _, parameters = spec.partition(":")
    if not family_named(name) and ("." in name or "/" in name or Path(spec).is_file()):
        return {"name": spec}
    values = {"name": name}
    for parameter in filter(str.strip, parameters.split(",")):
        key, _, value = parameter.rpartition("=")
        values[key.strip().lower() or "nodes"] = value.strip()
    return values


def _whole_number(name: str, value: object) -> int | None:
    if value is not None and not str(value).isdecimal():
        raise BadInput(f"{name} must be a whole number, as in regular:nodes=16,seed=1, not {value!r}")
    return None if value is None else int(str(value))


def _check_format(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise BadInput(f"{path}: the name of a drawing must end in one of {', '.join(_FORMATS)}")


def _cut_nodes(graph: nx.Graph) -> list[int]:
    return sorted(nx.articulation_points(nx.Graph(graph.edges) if graph.is_directed() else graph))


def _label(graph: nx.Graph, node: int) -> str:
    return "".join(filter(str.isprintable, str(graph.nodes[node].get("label", node))))


def _title(graph: nx.Graph, node: int) -> str:
    label = _label(graph, node)
    return label if label == str(node) else f"{node} ({label})"


def _diameter(graph: nx.Graph) -> str:
    """Exact if there is time to search from every node; else the longest of the paths that were found."""
    from scipy.sparse.csgraph import dijkstra

    size, links = len(graph), graph.number_of_edges()
    if size == 1 or links == size * (size - 1) // (1 if graph.is_directed() else 2):
        return str(min(1, size - 1))
    matrix = nx.to_scipy_sparse_array(graph, range(size), dtype=float, weight=None)
    if size * (matrix.nnz + size) <= _DIAMETER_WORK:
        return str(int(dijkstra(matrix).max()))
    longest, source = 0, 0
    for _ in range(8):  # the node farthest from another is likely to end a longest path
        distances = dijkstra(matrix, indices=source)
        longest, source = max(longest, int(distances.max())), int(distances.argmax())
    return f"at least {longest:,}"

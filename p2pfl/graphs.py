"""From the [topology] settings to a connected graph on the nodes 0..N-1."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import networkx as nx

from p2pfl import usercode
from p2pfl.config.topology import Topology
from p2pfl.errors import BadInput
from topologies import FAMILIES, SCHEDULES, TopologyError
from topologies.families import beneath, build_family
from topologies.files import read_graph
from topologies.numbering import numbered
from topologies.schedules import Arcs, Schedule
from topologies.weights import arcs


def given_graph(settings: Topology) -> nx.Graph | None:
    """The graph, if it fixes its own size: a file, a networkx graph, or a function of no arguments."""
    source = usercode.resolve(settings.name)
    with _as_bad_input():
        if isinstance(source, str):
            return None if source in FAMILIES + SCHEDULES else read_graph(Path(source), settings.directed)
        if callable(source):
            return None if _takes_node_count(source) else _checked(_call(source))
        return _checked(source)


def build_graph(settings: Topology, nodes: int, seed: int) -> nx.Graph:
    graph = given_graph(settings)
    if graph is None:
        source = usercode.resolve(settings.name)
        with _as_bad_input():
            if callable(source) and "round" in _parameters(source):
                graph = beneath(_schedule(source, nodes), nodes, seed)
            elif callable(source):
                graph = _checked(_call(source, nodes))
            else:
                graph = build_family(
                    source, nodes, seed, degree=settings.degree, p=settings.p, width=settings.width
                )
    if len(graph) != nodes:
        raise BadInput(f"topology: the graph has {len(graph)} nodes but the run has {nodes}; make them agree")
    return graph


@contextmanager
def _as_bad_input() -> Iterator[None]:
    try:
        yield
    except TopologyError as error:
        raise BadInput(f"topology: {error}") from error


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Annotations stay unevaluated, since they may name what only a type checker imports."""
    return inspect.signature(function, annotation_format=Format.STRING).parameters


def _takes_node_count(function: Callable[..., Any]) -> bool:
    """Whether it has a required argument, or a first one that is plainly the count, as in `nodes=16`."""
    parameters = list(_parameters(function).values())
    if not parameters or parameters[0].kind in (
        inspect.Parameter.VAR_POSITIONAL,
        inspect.Parameter.VAR_KEYWORD,
    ):
        return False
    first = parameters[0]
    return first.default is first.empty or (first.name in ("n", "nodes") and first.kind != first.KEYWORD_ONLY)


def _schedule(function: Callable[..., Any], nodes: int) -> Schedule:
    """From a user's function of (nodes, round). No single round's graph need be connected."""

    def graph_of(nodes: int, round: int) -> nx.Graph:
        graph = _call(function, nodes, round=round)
        if not isinstance(graph, nx.Graph) or not all(node in range(nodes) for node in graph):
            raise TopologyError(f"round {round} needs a networkx graph on nodes from 0 to {nodes - 1}")
        return graph

    def draw(nodes: int, round: int) -> Arcs:
        with _as_bad_input():
            graph = graph_of(nodes, round)
            if graph.is_directed() and not directed:
                raise TopologyError(f"the graph of round {round} is directed, but that of round 1 is not")
        tails, heads = arcs(graph)
        return tails[tails != heads], heads[tails != heads]

    directed = graph_of(nodes, 1).is_directed()
    return Schedule(draw, directed)


def _call(function: Callable[..., Any], *arguments: int, **keywords: int) -> Any:
    try:
        return function(*arguments, **keywords)
    except Exception as error:
        raise TopologyError(f"the function failed: {usercode.describe(error)}") from error


def _checked(graph: object) -> nx.Graph:
    if not isinstance(graph, nx.Graph):
        raise TopologyError(f"expected a networkx graph, and got {type(graph).__name__}")
    return numbered(graph)

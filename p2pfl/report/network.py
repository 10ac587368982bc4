"""network.json and links.jsonl: the nodes, their graph, and what became of it. They let a page be drawn
from the folder alone, without the data."""

import itertools
import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import networkx as nx
import numpy as np

from p2pfl.report.folder import FORMAT, replacing
from topologies.layout import positions

if TYPE_CHECKING:
    from p2pfl.runtime.plan import Plan

MAX_LINKS = 20_000
MAX_MIXED_NODES = 100


def describe(folder: Path, plan: Plan) -> None:
    graph = nx.empty_graph(plan.size) if plan.aggregated else plan.graph
    changing = "schedule" in graph.graph
    graph = first_round(graph) if changing else graph
    count = graph.number_of_edges()
    founders = min(plan.experiment.nodes or plan.size, plan.size)
    placed = nx.empty_graph(plan.size) if changing else graph
    place = positions(placed if founders == plan.size else placed.subgraph(range(founders)).copy())
    place = (place - place.min(axis=0)) / (np.ptp(place, axis=0).max() or 1)
    # `p2pfl node` keeps seats for nodes that may be added to the roster. They go in a row above the rest.
    seats = [(x, place[:, 1].max() + 0.15) for x in np.linspace(0, 1, plan.size - founders)]
    network = {
        "format": FORMAT,
        "names": [str(plan.graph.nodes[node].get("label", node)) for node in range(plan.size)],
        "rows": [int(rows) for rows in plan.rows],
        "positions": np.round([*place, *seats], 4).tolist(),
        "founders": founders,
        "directed": graph.is_directed(),
        "changing": changing,
        "link_count": count,
        "links": list(itertools.islice(graph.edges, 0, None, math.ceil(count / MAX_LINKS) or 1)),
        **_describe_data(plan),
    }
    with replacing(folder / "network.json") as file:
        file.write(json.dumps(network, default=int).encode())


def first_round(graph: nx.Graph) -> nx.Graph:
    """Of a topology that changes every round. The edges of `graph` itself carry no models."""
    schedule = graph.graph["schedule"]
    links = nx.empty_graph(len(graph), nx.DiGraph if schedule.directed else nx.Graph)
    if len(graph) > 1:
        links.add_edges_from(np.transpose(schedule.draw(len(graph), 1)).tolist())
    return links


def _describe_data(plan: Plan) -> dict[str, Any]:
    """Only rows in memory are looked at: reading a lazy Dataset would draw its random numbers."""
    data: Any = getattr(plan, "data", None)
    rows = getattr(getattr(data, "train", None), "rows", None)
    x, y = getattr(rows, "x", None), getattr(rows, "y", None)
    source = plan.experiment.data.source
    is_digits = isinstance(source, str) and source == "digits"  # pictures, though their rows are flat
    described: dict[str, Any] = {"row_shape": [8, 8] if is_digits else list(getattr(x, "shape", ())[1:])}
    # A run that hides each node's update must not publish its labels.
    if y is None or data.task != "classification" or y.ndim != 1 or plan.protection.active:
        return described
    labels = np.asarray(y).astype(int)
    # A stand-in for rows that lie on another machine repeats one index.
    holders = [
        node
        for node, shard in enumerate(data.train.shards)
        if len(shard) and shard.strides[0] and (len(shard) == 1 or shard[0] != shard[-1])
    ]
    counts = {}
    for node in holders[:: math.ceil(len(holders) / MAX_MIXED_NODES) or 1]:
        held = labels[data.train.shards[node]]
        counts[node] = np.bincount(held[held >= 0], minlength=data.outputs).tolist()
    return described | {"classes": list(map(str, data.labels or range(data.outputs))), "label_counts": counts}


def record_change(
    folder: Path, round: int, down: Iterable[int], sides: list[set[int]], repairs: list[tuple[int, int]]
) -> None:
    """The state from `round` on. `sides` are those of a partition."""
    line = {"round": round, "down": sorted(down), "repairs": sorted(repairs)}
    line["sides"] = sorted(map(sorted, sides)) if len(sides) > 1 else []
    with (folder / "links.jsonl").open("a", encoding="utf-8") as file:
        print(json.dumps(line, separators=(",", ":"), default=int), file=file)


def rewind(folder: Path, round: int) -> None:
    path = folder / "links.jsonl"
    whole = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    with replacing(path) as file:
        file.writelines(line + b"\n" for line in whole if json.loads(line)["round"] <= round)

"""The links in force, as a pure function of who is dead.

Nodes that agree on the dead therefore agree on the graph, without a message. Survivors that would be cut
off from each other are bridged along the roster. Listeners (nodes with no rows) carry nothing, so the
others, the carriers, are bridged past them from the start.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

import networkx as nx
import numpy as np

from topologies.schedules import RoundLinks, Schedule
from topologies.weights import arcs

Link = tuple[int, int]
Branch = tuple[int | None, tuple[int, ...]]

_REMEMBERED = 16
_SMALL = 100  # up to here networkx is quick enough, and a real node need not import scipy to repair


class Overlay:
    """A graph on the nodes 0..N-1, and what becomes of it as nodes die."""

    def __init__(self, graph: nx.Graph, listeners: frozenset[int] = frozenset(), repair: bool = True) -> None:
        self.size = len(graph)
        self.listeners = listeners
        self.schedule: Schedule | None = graph.graph.get("schedule")
        """If there is one, it says who exchanges models, and the graph carries only the rest."""
        self._base = graph
        self._repair = repair
        self._wraps = graph.is_directed() or graph.has_edge(self.size - 1, 0)
        self._start = _Wiring(graph)
        if listeners:
            bridged = graph.copy()
            bridged.add_edges_from(self._bridges(frozenset()))
            self._start = _Wiring(bridged)
        self._whole = Links(self._start.graph, listeners, frozenset(), [], repair)
        self._recent: dict[frozenset[int], Links] = {}

    def base_neighbours(self, node: int) -> tuple[int, ...]:
        """The node's neighbours in the graph as it was given, in either direction."""
        return tuple(sorted(set(nx.all_neighbors(self._base, node))))

    def without(self, dead: frozenset[int]) -> Links:
        if not dead:
            return self._whole
        links = self._recent.pop(dead, None)
        if links is None:
            bridges = self._bridges(dead) if self._repair else []
            links = Links(self._start.graph, self.listeners, dead, bridges, self._repair)
            if len(self._recent) == _REMEMBERED:
                del self._recent[next(iter(self._recent))]
        self._recent[dead] = links
        return links

    def _bridges(self, dead: frozenset[int]) -> list[Link]:
        carries = np.ones(self.size, dtype=bool)
        carries[np.fromiter(dead, np.intp, len(dead))] = False
        carries[list(self.listeners)] = False
        roster = np.flatnonzero(carries)
        if len(roster) == 0:
            return []
        walk = np.append(roster, roster[0]) if self._wraps else roster
        piece = self._start.pieces(carries)[walk].astype(np.int64)
        crossings = np.flatnonzero(piece[:-1] != piece[1:])
        _, first = np.unique(piece[crossings] * self.size + piece[crossings + 1], return_index=True)
        tails, heads = walk[crossings[first]], walk[crossings[first] + 1]
        new = ~self._start.has_links(tails, heads)  # a one-way link can join two components already
        bridges = list(zip(tails[new].tolist(), heads[new].tolist(), strict=True))
        graph = self._start.graph
        speakers = graph.pred if graph.is_directed() else graph.adj
        for listener in self.listeners - dead:
            if not any(carries[node] for node in speakers[listener]):
                bridges.append((int(roster[roster.searchsorted(listener) % len(roster)]), listener))
        return bridges


class _Wiring:
    """A graph whose components can be found quickly for any subset of its nodes."""

    def __init__(self, graph: nx.Graph) -> None:
        self.graph = graph

    def pieces(self, present: np.ndarray) -> np.ndarray:
        """For each present node, a number below N that names its strongly connected component."""
        size = len(present)
        if size <= _SMALL:
            find = nx.strongly_connected_components if self.graph.is_directed() else nx.connected_components
            pieces = np.zeros(size, dtype=int)
            for number, piece in enumerate(find(self.graph.subgraph(np.flatnonzero(present).tolist()))):
                pieces[list(piece)] = number
            return pieces

        from scipy.sparse import csr_array
        from scipy.sparse.csgraph import connected_components

        starts, heads = self._compressed
        # Nothing leads to an absent node any more, so no cycle passes through it.
        kept = present.take(heads)
        kept_before = np.zeros(len(heads) + 1, dtype=np.int32)
        np.cumsum(kept, out=kept_before[1:])
        matrix = csr_array((np.ones(kept_before[-1]), heads[kept], kept_before.take(starts)), (size, size))
        return connected_components(matrix, connection="strong")[1]

    def has_links(self, tails: np.ndarray, heads: np.ndarray) -> np.ndarray:
        wanted = tails * len(self.graph) + heads
        return self._codes.searchsorted(wanted, "right") > self._codes.searchsorted(wanted)

    @cached_property
    def _codes(self) -> np.ndarray:
        """Each link as the one number tail × N + head, sorted."""
        tails, heads = arcs(self.graph)
        return np.sort(tails.astype(np.int64) * len(self.graph) + heads)

    @cached_property
    def _compressed(self) -> tuple[np.ndarray, np.ndarray]:
        tails, heads = np.divmod(self._codes, len(self.graph))
        return tails.searchsorted(np.arange(len(self.graph) + 1)), heads.astype(np.int32)


class Links:
    """The graph among the living. It never changes, and works out each answer when first asked."""

    def __init__(
        self,
        start: nx.Graph,
        listeners: frozenset[int],
        dead: frozenset[int],
        bridges: list[Link],
        repair: bool,
    ) -> None:
        self.dead = dead
        self._start = start
        self._listeners = listeners
        self._bridges = bridges
        self._bridged_to: dict[int, list[int]] = defaultdict(list)
        self._bridged_from: dict[int, list[int]] = defaultdict(list)
        for tail, head in bridges:
            self._bridged_to[tail].append(head)
            self._bridged_from[head].append(tail)
        self._neighbours: dict[int, tuple[int, ...]] = {}
        self._schedule: Schedule | None = start.graph.get("schedule")
        self._skipped = dead | listeners if repair else listeners
        self._rounds: dict[int, RoundLinks] = {}

    def during(self, round: int) -> Links | RoundLinks:
        """The links along which models go in this round. Repair lays a schedule over the living alone."""
        if self._schedule is None:
            return self
        if round not in self._rounds:
            if len(self._rounds) == _REMEMBERED:
                del self._rounds[min(self._rounds)]
            roster = np.delete(np.arange(len(self._start)), list(self._skipped))
            self._rounds[round] = RoundLinks(self._schedule, round, roster, self._listeners, self.dead)
        return self._rounds[round]

    def neighbours(self, node: int) -> tuple[int, ...]:
        """The nodes linked to this one in either direction, sorted."""
        found = self._neighbours.get(node)
        if found is None:
            bridged = (*self._bridged_to.get(node, ()), *self._bridged_from.get(node, ()))
            found = self._neighbours[node] = self._living(node, nx.all_neighbors(self._start, node), bridged)
        return found

    def successors(self, node: int) -> tuple[int, ...]:
        """The nodes that this one sends to, sorted."""
        if not self._start.is_directed():
            return self.neighbours(node)
        return self._living(node, self._start.successors(node), self._bridged_to.get(node, ()))

    def graph(self) -> nx.Graph:
        """A new graph of the live nodes, under their own numbers."""
        graph = self._start.copy()
        graph.remove_nodes_from(self.dead)
        graph.add_edges_from(self._bridges)
        return graph

    @cached_property
    def components(self) -> int:
        """How many separate pieces the live nodes form, ignoring direction: one for each tree."""
        return sum(parent is None for parent, _ in self._forest.values())

    def tree(self, node: int) -> Branch:
        """The node's parent and children in a breadth-first tree of its component."""
        return self._forest.get(node, (None, ()))

    def _living(self, node: int, given: Iterable[int], bridged: Iterable[int]) -> tuple[int, ...]:
        return () if node in self.dead else tuple(sorted({*given, *bridged} - self.dead))

    @cached_property
    def _forest(self) -> dict[int, Branch]:
        parents: dict[int, int | None] = {}
        forest: dict[int, Branch] = {}
        for root in sorted(range(len(self._start)), key=self._listeners.__contains__):
            if root in parents or root in self.dead:
                continue
            parents[root] = None
            queue = [root]
            for node in queue:
                children = tuple(other for other in self.neighbours(node) if other not in parents)
                parents.update(dict.fromkeys(children, node))
                forest[node] = parents[node], children
                queue += children
        return forest

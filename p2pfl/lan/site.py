"""From one site's own rows to the plan that all sites share."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np

from gossip.learner import Array
from gossip.secure.identity import Identity
from gossip.secure.sender import Secrecy
from p2pfl import data as sources
from p2pfl import usercode
from p2pfl.config.experiment import Experiment
from p2pfl.config.loading import plain
from p2pfl.data.examples import each
from p2pfl.data.rows import FederatedData, Split
from p2pfl.errors import BadInput
from p2pfl.graphs import build_graph
from p2pfl.lan import totals
from p2pfl.lan.lobby import Lobby, Restarted, as_received
from p2pfl.lan.roster import Key
from p2pfl.report.folder import MAY_CHANGE, flat
from p2pfl.runtime.neural import NeuralPlan
from p2pfl.runtime.plan import Plan, planned
from p2pfl.runtime.shapes import count, either, mapping, record, shallow
from p2pfl.runtime.transport import BASE_MESSAGE_BYTES
from p2pfl.vertical.plan import VerticalPlan, vertical_plan

# Each site's file was exported by someone else, so how it is found and read is that site's own affair.
_OWN_AFFAIRS = (
    "nodes",
    "model.trained",
    *(f"data.{key}" for key in ("source", "test", "columns", "missing", "decimal", "ignore")),
)
_COLUMN = record({"name": str, "kind": str}, {"categories": [str]})
_SURVEY = record(
    {"node": str, "shape": [count]},
    {"kind": str, "labels": [either(int, float, str)], "rows": count, "columns": [_COLUMN], "unused": [str]},
)


def comparable(experiment: Experiment) -> dict[str, Any]:
    """The settings that all nodes must share. Code is compared by its digest, and never sent."""
    settings = {}
    for key, value in flat(plain(experiment)):
        if key in MAY_CHANGE - {"protocol.minority"} or ".".join(key.split(".")[:2]) in _OWN_AFFAIRS:
            continue
        if usercode.is_reference(value):
            usercode.resolve(value)
            file, name = value.rsplit(":", 1)
            value = f"{name} in code with digest {_digest(Path(file).read_text('utf-8-sig').encode())}"
        elif isinstance(value, str) and Path(value).is_absolute() and Path(value).is_file():
            value = "a file"  # what it holds is compared once it is read
        settings[key] = value
    return settings


@contextlib.contextmanager
def agreed_plan(
    experiment: Experiment, lobby: Lobby, key: Key, own_rows: bool, seats: int = 0
) -> Iterator[Plan]:
    """Without `own_rows`, every node reads the whole source and keeps the share that a simulation would
    deal it. `seats` are kept for nodes that are added later."""
    while True:
        with contextlib.ExitStack() as stack:
            try:
                plan = stack.enter_context(_Site(experiment, lobby, key).planned(own_rows, seats))
            except Restarted:
                lobby.begin_again()
                continue
            except BadInput:
                lobby.leave()
                raise
            yield plan
            return


def with_data(experiment: Experiment, data: FederatedData) -> Experiment:
    nodes = len(data.train.shards)
    return experiment.model_copy(update={"nodes": nodes}).replace("data", source=data)


def spread(split: Split, node: int, rows: list[int]) -> Split:
    """A lone site's split as one of a federation's. Of the other nodes' shards only the lengths are real."""
    shards = [np.broadcast_to(np.int64(0), count) for count in rows]
    return Split(split.rows, [*shards[:node], split.shards[0], *shards[node + 1 :]])


class _Site:
    """Implements `p2pfl.data.sites.Sites`."""

    def __init__(self, experiment: Experiment, lobby: Lobby, key: Key) -> None:
        self._experiment = experiment
        self._lobby = lobby
        self._key = key
        self._node = lobby.node
        self.name = lobby.roster[lobby.node].name

    def gather(self, own: Any) -> list[Any]:
        surveys = self._lobby.gather("surveys", own, either(None, _SURVEY))
        if self._node >= len(surveys) and not any(surveys):
            return [own]
        for node, survey in enumerate(surveys):
            if (survey is None) != (own is None):
                has, lacks = (self._called(node), "this node")[:: 1 if survey else -1]
                raise BadInput(f"{has} has data of its own but {lacks} has not; give every node --data")
            if survey and ("columns" in survey) != ("columns" in own):
                has, lacks = (self._called(node), "this node")[:: 1 if "columns" in survey else -1]
                raise BadInput(f"{has} reads a table but {lacks} reads arrays; give all one kind of data")
        # The roster says whose a survey is, whatever the survey says.
        return [survey and survey | {"node": self._called(node)} for node, survey in enumerate(surveys)]

    def add(self, own: Array) -> Array:
        if self._experiment.privacy.secure:
            total = totals.add_secretly(
                self._lobby, own, Secrecy(self._identity(), self._experiment.privacy.colluders)
            )
        else:
            total = totals.add_openly(self._lobby, own)
        return own if total is None else total

    @contextlib.contextmanager
    def planned(self, own_rows: bool, seats: int) -> Iterator[Plan]:
        experiment, lobby, node = self._experiment, self._lobby, self._node
        if experiment.protocol.name == "vertical":
            yield self._vertical_plan(own_rows)
            return
        data = self._own_data() if own_rows else self._dealt_data()
        founders = len(lobby.introductions)
        if experiment.nodes not in (None, founders, len(lobby.roster)):
            raise BadInput(f"nodes is {experiment.nodes}, but the roster has {founders}; leave `nodes` out")
        if node >= founders + seats:
            raise BadInput(f"a run takes at most {seats} nodes beyond the {founders} that it began with")
        graph = _with_seats(build_graph(experiment.topology, founders, experiment.seed), seats)
        local = with_data(experiment, data)
        if seats:
            local = local.replace("train", evaluate_nodes=len(graph))  # each owner wants its own figures
        if node >= founders:
            local = local.replace("topology", name=graph.subgraph(range(node + 1)).copy())
        with planned(local) as plan:
            plan.experiment = experiment.model_copy(update={"nodes": founders})
            if seats:
                plan.wire(graph, [*plan.rows, *[1] * seats][: len(graph)])
            self._compare("model", _description(plan, data))
            if isinstance(plan, NeuralPlan):
                self._share_initial_weights(plan)
            plan.protection.identities = {node: self._identity()}
            lobby.seal()
            yield plan

    def _vertical_plan(self, own_rows: bool) -> Plan:
        """The parties' columns differ by design, and they align their rows within the run."""
        experiment, lobby = self._experiment, self._lobby
        if own_rows:
            files = {self._node: (experiment.data.source, experiment.data.test)}
            plan = VerticalPlan(experiment, [member.name for member in lobby.roster], files)
        else:
            plan = vertical_plan(experiment)
        lobby.seal()
        if len(lobby.roster) != len(lobby.introductions):
            raise BadInput("no party can be added to a vertical run that has begun")
        return plan

    def _own_data(self) -> FederatedData:
        experiment, node = self._experiment, self._node
        settings = experiment.data.model_copy(update={"partition": None, "column": None, "sizes": None})
        if experiment.data.column:
            settings = settings.model_copy(update={"ignore": [*settings.ignore, experiment.data.column]})
        own = sources.load(settings, 1, experiment.seed, 1, bool(experiment.privacy.dp), self)
        rows = list(self._lobby.gather("rows", len(own.train.shards[0]), count))
        rows += [1] * (node + 1 - len(rows))
        nothing = [0] * len(rows)
        return dataclasses.replace(
            own,
            train=spread(own.train, node, rows),
            test=spread(own.test, node, nothing),
            validation=own.validation and spread(own.validation, node, nothing),
        )

    def _dealt_data(self) -> FederatedData:
        experiment = self._experiment
        self.gather(None)
        founders = len(self._lobby.introductions)
        if self._node >= founders:
            raise BadInput("the source was dealt out before this node was added; give it rows with --data")
        data = sources.load(experiment.data, founders, experiment.seed, founders, bool(experiment.privacy.dp))
        rows = self._lobby.gather("rows", len(data.train.shards[self._node]), count)
        for node, shard in enumerate(data.train.shards):
            if len(shard) != rows[node]:
                raise BadInput(
                    f"data.source deals {self._called(node)} {rows[node]} rows there but {len(shard)} here"
                )
        return data

    def _compare(self, step: str, own: dict[str, Any]) -> None:
        own = as_received(own)
        for node, theirs in enumerate(self._lobby.gather(step, own, mapping(str, shallow))):
            for aspect in (*own, *theirs):
                if own.get(aspect) != theirs.get(aspect):
                    raise BadInput(
                        f"the models differ: {aspect} is {theirs.get(aspect, 'missing')!s:.80} at "
                        f"{self._called(node)} but {own.get(aspect, 'missing')!s:.80} here"
                    )

    def _share_initial_weights(self, plan: NeuralPlan) -> None:
        """One seed gives one start, unless machines or torch versions differ. Then node 0's is everyone's."""
        lobby, own = self._lobby, plan.course.initial["model"]
        if len(set(lobby.gather("weights' digests", _digest(own.data), str))) == 1 or lobby.accord:
            return
        lobby.transport.max_bytes = BASE_MESSAGE_BYTES + own.nbytes
        found: list[Array] = []

        def like_ours(value: Any) -> bool:
            return isinstance(value, np.ndarray) and (value.shape, value.dtype) == (own.shape, own.dtype)

        # They stay out of the accord: whoever comes later takes a current model anyway.
        lobby.gather("weights", None if self._node else own, either(None, like_ours), found.extend)
        if found:
            plan.course.initial = plan.course.initial | {"model": found[0]}

    def _identity(self) -> Identity:
        run, roster = self._lobby.run.to_bytes(8), self._lobby.roster  # the roster may grow meanwhile
        return Identity(run, self._key.signer, lambda node: bytes.fromhex(roster[node].signing_key))

    def _called(self, node: int) -> str:
        return self._lobby.roster[node].name


def _description(plan: Plan, data: FederatedData) -> dict[str, Any]:
    x, _ = data.train.rows.take(np.arange(0))
    description = {
        "the shape of a row": str(each(lambda rows: list(rows.shape[1:]), x)),
        "the number of outputs": data.outputs,
        "the list of labels": data.labels,
        "the encoding's digest": data.encoder
        and _digest(data.encoder.model_dump_json(exclude={"agreed": {"notes"}}).encode()),
        "the topology's digest": _digest(repr(sorted(map(sorted, plan.graph.edges))).encode()),
    }
    if isinstance(plan, NeuralPlan):
        for name, weight in plan.engine.module(plan.engine.initial).named_parameters():
            description[name] = f"{str(weight.dtype).removeprefix('torch.')} {list(weight.shape)}"
            if not weight.requires_grad:  # never sent, so never averaged into agreement
                description[name] = (
                    f"frozen, with digest {_digest(weight.double().contiguous().numpy().data)}"
                )
    return description


def _with_seats(graph: nx.Graph, seats: int) -> nx.Graph:
    """Each seat links to as many founders as a founder does, and itself. An empty seat counts as dead."""
    founders, wide = len(graph), graph.copy()
    links = min(founders, 1 + round(2 * graph.to_undirected().number_of_edges() / founders))
    for seat in range(seats):
        for link in range(links):
            founder = (seat + link * founders // links) % founders
            wide.add_edges_from([(founders + seat, founder), (founder, founders + seat)])
    return wide


def _digest(content: Any) -> str:
    return hashlib.sha256(content).hexdigest()[:12]

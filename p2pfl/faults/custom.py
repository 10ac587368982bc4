"""A user's own fault: a function of (graph, rounds, rng) that returns ordinary faults."""

from collections.abc import Iterable
from typing import Any

import networkx as nx
import numpy as np
from pydantic import ValidationError

from p2pfl import usercode
from p2pfl.config.faults import KINDS, Fault
from p2pfl.config.loading import explain
from p2pfl.errors import BadInput


def expand(fault: Fault, graph: nx.Graph, rounds: int, rng: np.random.Generator) -> list[Fault]:
    """The ordinary faults that this one stands for."""
    if fault.kind in KINDS:
        return [fault]
    function = usercode.resolve(fault.kind)
    try:
        made = function(graph.copy(), rounds, rng)
        listed = isinstance(made, Iterable) and not isinstance(made, dict | Fault | str)
        faults = list(made) if listed else None
    except Exception as error:
        raise BadInput(f"the function failed: {usercode.describe(error)}") from error
    if faults is None:
        raise BadInput(f"the function must return a list of faults, not {type(made).__name__}")
    return [_ordinary(item, index) for index, item in enumerate(faults)]


def _ordinary(item: Any, index: int) -> Fault:
    try:
        fault = Fault.model_validate(item)
    except ValidationError as error:
        raise BadInput(f"fault {index} from the function: {explain(error)}") from error
    if fault.kind not in KINDS:
        raise BadInput(f"fault {index} from the function must be of a built-in kind")
    return fault

"""What the body of each kind of message must look like. A real node checks it once, at the door.

Handlers mostly file a body away, and the round that uses it later could not tell who had sent it. A kind
that is not listed here is left to its handler, whose complaint also ends as a refusal (`Actor.refuse`).

A shape is a type, None, a tuple of shapes, a list of one shape for any number of items, or a function.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gossip.actor import Actor
from gossip.learner import Array
from gossip.message import Message
from p2pfl.config.experiment import Experiment
from p2pfl.runtime.codec import LARGEST_COUNT


def fits(shape: Any, value: Any) -> bool:
    if shape is None:
        return value is None
    if isinstance(shape, type):
        return isinstance(value, shape)
    if isinstance(shape, tuple):
        return (
            isinstance(value, tuple)
            and len(value) == len(shape)
            and all(map(fits, shape, value, strict=True))
        )
    if isinstance(shape, list):
        return isinstance(value, tuple) and all(fits(shape[0], item) for item in value)
    return shape(value)


def count(value: Any) -> bool:
    return type(value) is int and 0 <= value < LARGEST_COUNT


def either(*shapes: Any) -> Callable[[Any], bool]:
    return lambda value: any(fits(shape, value) for shape in shapes)


def mapping(key: Any, item: Any) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(fits((key, item), pair) for pair in value.items())


def record(required: dict[str, Any], optional: dict[str, Any]) -> Callable[[Any], bool]:
    known = required | optional
    return lambda value: (
        isinstance(value, dict)
        and required.keys() <= value.keys() <= known.keys()
        and all(fits(known[key], item) for key, item in value.items())
    )


def shallow(value: Any, depth: int = 4) -> bool:
    """A number or text, or shallow lists of them: safe to compare and to print."""
    if isinstance(value, tuple):
        return depth > 0 and all(shallow(item, depth - 1) for item in value)
    return value is None or isinstance(value, int | float | str)


def _words(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.uint64 and value.ndim == 1


def _entry(value: Any) -> bool:
    return isinstance(value, int | float | np.ndarray)


_NUMBER = either(int, float)
_STAMP = (count, int)
_FORM = [(str, [count], str, [count])]


class Shapes:
    def __init__(self, actor: Actor, model: Array | None, experiment: Experiment) -> None:
        """`model` is the vector that nodes share. Protocols that have none bring bodies of their own."""
        self._actor = actor

        def node(value: Any) -> bool:
            return count(value) and value < actor.size

        def nodes_as_bits(value: Any) -> bool:
            return isinstance(value, bytes) and not int.from_bytes(value, "little") >> actor.size

        standings = (nodes_as_bits, [node], [count])
        sealed = (
            *(str, [int], node, [node], count, count, mapping(node, _NUMBER), [node]),
            *(mapping(node, bytes), _FORM, [int], _words),
        )
        self._bodies: dict[str, Any] = {
            "ping": either(None, node),
            "pong": either(None, node),
            "probe": node,
            "vouch": node,
            "news": standings,
            "view": standings,
            "hello": count,
            "vote": (count, bool, (count, count), [node]),
            "leads": [node],
            "accepted": (count,) * 5,
            "call": (count, [node], bool),
            "finished": _STAMP,
            "settled": _STAMP,
            "keep": sealed,
        }
        self._answers: dict[str, Any] = {
            "hello": count,
            "knock": either(None, count),
            "vote": either(None, (count, bool)),
            "ready": either(None, ((bytes, bytes, bytes), _FORM, [int], either(None, str))),
            "share": either(None, mapping(node, bytes)),
            "mask": either(None, _words),
            "unmask": either(None, mapping(node, bytes)),
        }
        if model is not None:
            self._add_models(model, experiment, node, sealed)

    def allow(self, message: Message) -> bool:
        if message.kind == "answer":
            asked = (request.kind for request in self._actor.requests if request.round == message.round)
            return all(fits(self._answers.get(kind, object), message.body) for kind in asked)
        return fits(self._bodies.get(message.kind, object), message.body)

    def _add_models(self, model: Array, experiment: Experiment, node: Any, sealed: Any) -> None:
        shape, dtypes, size = model.shape, (model.dtype, np.float64), self._actor.size

        def vector(value: Any) -> bool:
            return isinstance(value, np.ndarray) and value.dtype in dtypes and value.shape == shape

        def state(value: Any) -> bool:
            return isinstance(value, dict) and vector(value.get("model"))

        def bits(value: Any) -> bool:
            return isinstance(value, bytes) and len(value) in (0, -(-size // 8))

        def update(value: Any) -> bool:
            """Which entries it has is the algorithm's affair. A compressed or masked one has no model."""
            return (
                fits(mapping(str, _entry), value)
                and ("model" not in value or vector(value["model"]))
                and all(count(value.get(key, 0)) for key in ("holds", "base", "last_used"))
            )

        if experiment.protocol.name == "push-sum":
            offer: Any = (count, either(None, ((count, count, count), _NUMBER, vector)))
        else:
            offer = (count, count, either(None, update))
        mean = (vector, count, count, int)
        result = (state, bits, count, count)
        entry = (count, count, count, [node], [node], either(None, result), either(None, sealed), [node])
        self._bodies |= {
            "offer": offer,
            "latest": offer,
            "mean": (_STAMP, mean),
            "propose": entry,
            "update": update,
            "holdings": (_STAMP, (count, mapping([node], mean), mapping([node], sealed))),
        }
        self._answers |= {"fetch": either(None, (count, state)), "final": either(None, mean)}

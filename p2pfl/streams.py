"""Random streams: one for each seed, node, round and purpose, so that no job depends on another."""

import contextlib
import hashlib
import random  # noqa: TID251  (users' code draws from it, so it has to be seeded)
from collections.abc import Iterator

import numpy as np
import torch

from gossip.learner import Array


def stream_seed(*key: object) -> int:
    """A 32-bit seed, which is all that torch's and numpy's global generators take in."""
    return int.from_bytes(_stream(key, 4), "little")


def row_order(seed: int, node: int, round: int, epoch: int, rows: int) -> Array:
    """The permutation of its shard that a node trains in. Epochs count from 0."""
    # Sorting hashed keys costs a small shard a fifth of what building a numpy generator would.
    keys = np.frombuffer(_stream((seed, node, round, "order", epoch), 8 * rows), "<u8")
    return keys.argsort()


def batch_sizes(rows: int, batch_size: int) -> list[int]:
    """The last batch may be smaller, but a lone row joins the batch before it."""
    full, rest = divmod(rows, batch_size)
    if rest == 1 and full:
        return [batch_size] * (full - 1) + [batch_size + 1]
    return [batch_size] * full + [rest] * (rest > 0)


def seed_globals(seed: int, device: torch.device) -> None:
    """Seeds every generator that a module or a dataset might draw from."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    random.seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


@contextlib.contextmanager
def globals_kept(device: torch.device) -> Iterator[None]:
    """Leaves those generators as the caller had them."""
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()  # noqa: NPY002
    on_device = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])  # noqa: NPY002
        random.setstate(states[2])
        if on_device is not None:
            torch.cuda.set_rng_state(on_device, device)


def _stream(key: tuple[object, ...], size: int) -> bytes:
    return hashlib.shake_128(" ".join(map(str, key)).encode()).digest(size)

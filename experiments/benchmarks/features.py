"""What each feature adds to a round: `python features.py [FEATURE ...]`.

The floor is plain gossip: 20 nodes train 784-64-10 on 60,000 rows in batches of 32, with evaluation off.
"""

import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from harness import print_header, print_row

import p2pfl
import p2pfl.data

NODES, ROUNDS = 20, 6
SERVED = {"protocol": "aggregator"}
FEATURES: dict[str, dict[str, Any]] = {
    "gossip": {},
    **{name: {"protocol": name} for name in ("aggregator", "async", "push-sum", "relay-sum")},
    "one-peer exponential": {"topology": "one-peer-exponential"},
    "epidemic": {"topology": "epidemic"},
    **{name: {"algorithm": name} for name in ("gradient-tracking", "quasi-global-momentum")},
    **{
        name: SERVED | {"algorithm": name}
        for name in ("fedprox", "fednova", "scaffold", "feddyn", "fedyogi", "qfedavg", "median", "fedsam")
    },
    "adam": {"train": {"optimizer": "adam"}},
    "evaluation every round": {"train": {"evaluate_every": 1}},
    "checkpoint every round": {"protocol": {"checkpoint_every": 0}},
    "10% message loss": {"faults": [{"kind": "loss", "rate": 0.1}]},
    "top-k and 8 bits": {"compression": {"keep": 0.05, "bits": 8}},
    "krum against sign flips": SERVED | {"attack": "sign-flip", "defence": "krum"},
    "trimmed mean in gossip": {"defence": "trimmed-mean"},
    "secure gossip": {"privacy": {"secure": True}},
    "secure aggregator": SERVED | {"privacy": {"secure": True}},
    "DP per node": SERVED | {"privacy": {"dp": {"level": "node", "noise_multiplier": 0.1}}},
    "DP per example": {"privacy": {"dp": {"level": "example", "noise_multiplier": 1.0}}},
}


def seconds_a_round(
    driver: Callable[..., p2pfl.Run], data: dict[str, Any], settings: dict[str, Any]
) -> float:
    round_ends: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        driver(
            **settings | {"train": {"evaluate_every": 0} | settings.get("train", {})},
            data=data,
            nodes=NODES,
            rounds=ROUNDS + 2,  # the first round warms up and the last evaluates, so neither is timed
            on_round=lambda _: round_ends.append(time.perf_counter()),
            out=folder,
            progress=False,
        )
    return statistics.fmean(later - earlier for earlier, later in itertools.pairwise(round_ends[:-1]))


def main() -> None:
    fashion = p2pfl.data.load(p2pfl.Data(source="fashion-mnist", shape=[784]), 1, 0, 1)
    train, test = (split.rows.take(np.arange(len(split.rows))) for split in (fashion.train, fashion.test))
    data = {"source": train, "test": test, "labels": list(range(10))}
    print_header("Feature", "Simulated, ms a round", "20 processes, ms a round")
    for name in sys.argv[1:] or FEATURES:
        drivers = [p2pfl.simulate, p2pfl.launch][: 1 if "attack" in FEATURES[name] else 2]
        print_row(
            name, *(f"{1000 * seconds_a_round(driver, data, FEATURES[name]):.0f}" for driver in drivers)
        )


if __name__ == "__main__":
    main()

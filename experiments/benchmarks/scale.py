"""How a simulation's time and memory grow with its nodes: `python scale.py`.

The model is 784-32-10, and the same 60,000 rows are dealt out among the nodes.
"""

import itertools
import json
import statistics
import sys
import tempfile
import time

from harness import measure, print_header, print_row

import p2pfl

ROUNDS, CRASH_ROUND, REPEATS = 10, 4, 3
CASES = [
    ("gossip", 1000),
    ("gossip", 10_000),
    ("aggregator", 100),
    ("aggregator", 1000),
    ("aggregator", 10_000),
]


def run(protocol: str, nodes: int) -> dict[str, float]:
    round_ends: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        p2pfl.simulate(
            nodes=nodes,
            rounds=ROUNDS + 2,  # the first round warms up and the last evaluates, so neither is timed
            data="fashion-mnist",
            model={"hidden": [32]},
            train={"lr": 0.05, "batch_size": 10, "evaluate_every": 0},
            protocol=protocol,
            faults=[{"kind": "crash", "fraction": 0.1, "round": CRASH_ROUND}],
            on_round=lambda _: round_ends.append(time.perf_counter()),
            out=folder,
            progress=False,
        )
    seconds = [later - earlier for earlier, later in itertools.pairwise(round_ends[:-1])]
    return {"median": statistics.median(seconds), "mean": statistics.fmean(seconds)}


def main() -> None:
    print_header("Protocol", "Nodes", "Median round, s", "Mean round, s", "Whole run, s", "MiB")
    commands = {case: [sys.executable, __file__, *map(str, case)] for case in CASES}
    runs: dict[tuple[str, int], list[dict[str, float]]] = {case: [] for case in CASES}
    for case in CASES * REPEATS:  # in turns, so that a slow spell of the machine hits them all
        began = time.perf_counter()
        runs[case].append(measure(commands[case]) | {"whole": time.perf_counter() - began})
    for (protocol, nodes), found in runs.items():
        median, mean, whole = (statistics.median(run[key] for run in found) for key in found[0])
        mib = measure(commands[protocol, nodes], memory=True)["mib"]
        print_row(protocol, f"{nodes:,}", f"{median:.3f}", f"{mean:.3f}", f"{whole:.1f}", f"{mib:,.0f}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(run(sys.argv[1], int(sys.argv[2]))))
    else:
        main()

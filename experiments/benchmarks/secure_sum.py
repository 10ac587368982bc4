"""The secure sum beside Flower's SecAgg+, and what it costs one sender in a large group.

    python experiments/benchmarks/secure_sum.py [rounds | senders]

rounds: 20 nodes average 1,000,000 floats each over a complete mask graph, with no training. Dropouts deal
their shares and then send no vector, so their keys must be recovered. Both simulate whole rounds, ours
with the elected aggregator's commits. FLOWER_VENV names a virtual environment with
`pip install "flwr[simulation]==1.47.0"`; without it, Flower is left out.

senders: the processor time and the bytes that one round's sum of 10,000 floats takes from a sender.
"""

import argparse
import functools
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
from harness import isolated, measure, print_header, print_row
from torch import nn

import p2pfl
from gossip.secure import graph, identity
from gossip.secure.sender import Sender
from gossip.secure.summation import PHASES
from p2pfl.learning.algorithms import FedAvg
from p2pfl.runtime import codec

NODES, FLOATS, ROUNDS = 20, 1_000_000, 4
FLOWER = str(Path(__file__).with_name("secure_sum_flower.py"))


@functools.cache
def vector(node, floats):
    return np.random.default_rng(node).uniform(-1, 1, floats).astype(np.float32)


class Untrained(FedAvg):
    async def update(self, turn, state):
        return {"model": vector(turn.node, len(state["model"]))}


def run(driver, nodes, floats, rounds, **more):
    rows = (np.zeros((nodes, floats // 1000), np.float32), np.arange(nodes) % 2)
    with tempfile.TemporaryDirectory() as folder:
        return driver(
            model=lambda: nn.Linear(floats // 1000, 1000, bias=False),
            data=rows,
            test=rows,
            nodes=nodes,
            rounds=rounds,
            algorithm=Untrained,
            protocol={"name": "aggregator", "failure_timeout": 60},
            train={"evaluate_every": 0, "workers": 1},
            privacy={"secure": True},
            out=folder,
            progress=False,
            **more,
        )


def ours(driver, dropouts):
    mask, ends, survivors = Sender.mask, [], range(NODES - dropouts)

    async def mask_or_drop_out(sender, *question):
        return await mask(sender, *question) if sender._actor.node in survivors else None

    Sender.mask = mask_or_drop_out  # real nodes are forked, and take this along
    # The last round is left out with the first, since it evaluates the model.
    done = run(driver, NODES, FLOATS, ROUNDS + 1, on_round=lambda _: ends.append(time.perf_counter()))
    exact = np.mean([vector(node, FLOATS) for node in survivors], 0, np.float64)
    error = np.abs(done.model.weight.detach().numpy().ravel() - exact).max()
    seconds = statistics.median(after - before for before, after in itertools.pairwise(ends[:-1]))
    print(json.dumps({"round_s": seconds, "error": error}))


def compare_rounds(drivers, dropout_counts):
    commands = {driver: [sys.executable, __file__, "--ours", driver] for driver in drivers}
    if venv := os.environ.get("FLOWER_VENV"):
        sizes = map(str, (NODES, FLOATS, ROUNDS))
        commands = {"Flower": isolated([f"{venv}/bin/python", FLOWER, *sizes])} | commands
    print_header("Dropouts", "Contender", "s a round", "Against Flower", "Largest error")
    for dropouts in dropout_counts:
        found = {}
        for name, command in commands.items():
            found[name] = own = measure([*command, str(dropouts)])
            ratio = f"{found['Flower']['round_s'] / own['round_s']:.1f}×" if venv else ""
            print_row(dropouts, name, f"{own['round_s']:.3f}", ratio, f"{own['error']:.1e}")


def compare_senders(watched=range(1, 11)):
    spent = Counter()

    def metered(answer):
        async def metered_answer(sender, *question):
            if sender._actor.node not in watched:
                return await answer(sender, *question)
            identity._is_valid.cache_clear()  # simulated nodes would else share the checking of signatures
            began = time.process_time()
            result = await answer(sender, *question)
            spent["ms"] += 1000 * (time.process_time() - began)
            spent["kB"] += (codec.size("question", question) + codec.size("answer", result)) / 1000
            return result

        return metered_answer

    for phase in PHASES:
        setattr(Sender, phase, metered(getattr(Sender, phase)))
    print_header("Nodes", "Mask neighbours", "ms a sender", "kB to and from a sender")
    for nodes in (100, 1000):
        spent.clear()
        assert run(p2pfl.simulate, nodes, 10_000, 1).summary["contributors"] == nodes
        costs = (f"{spent[unit] / len(watched):.1f}" for unit in ("ms", "kB"))
        print_row(nodes, graph.shape(nodes, 3, 0).degree, *costs)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", nargs="?", choices=["rounds", "senders"], help="else both")
    parser.add_argument("--dropouts", type=int, nargs="+", default=[0, 2])
    parser.add_argument("--launch", action="store_true", help="also with a process for each of our nodes")
    parser.add_argument("--ours", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.ours:
        return ours(getattr(p2pfl, options.ours[0]), int(options.ours[1]))
    if options.part != "senders":
        compare_rounds(["simulate", *["launch"] * options.launch], options.dropouts)
    if options.part != "rounds":
        compare_senders()


if __name__ == "__main__":
    main()

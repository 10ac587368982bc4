"""Seconds a round beside a plain loop and Apple's pfl: `python peers.py [WORKLOAD ...]`.

PFL_VENV names a virtual environment of Python 3.12, the last that pfl supports, with
`pip install torch==2.16.0 pfl==0.6.0`. Without it, pfl is left out.
"""

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from harness import isolated, measure, print_header, print_row
from workloads import WORKLOADS, Workload

import p2pfl.data

SCRIPT = str(Path(__file__).with_name("contenders.py"))


def write_data(path: Path, workload: Workload) -> None:
    """Every contender reads the same rows, dealt the same way."""
    partition = "dirichlet" if workload.skewed else "iid"
    settings = p2pfl.Data(source="fashion-mnist", shape=[784], partition=partition)
    data = p2pfl.data.load(settings, workload.nodes, 0, workload.nodes)
    # BatchNorm refuses a batch of one row, which only p2pfl steers around.
    shards = [shard[:-1] if len(shard) % workload.batch_size == 1 else shard for shard in data.train.shards]
    x, y = data.train.rows.take(np.concatenate(shards))
    x_test, y_test = data.test.rows.take(np.arange(len(data.test.rows)))
    owner = np.repeat(np.arange(workload.nodes), [len(shard) for shard in shards])
    np.savez(path, x=x.numpy(), y=y.numpy(), owner=owner, x_test=x_test.numpy(), y_test=y_test.numpy())


def command(contender: str, workload: str, rounds: int, data: Path) -> list[str]:
    arguments = [SCRIPT, contender, workload, str(rounds), str(data)]
    if contender != "pfl":
        return [sys.executable, *arguments]
    torchrun = [f"{os.environ['PFL_VENV']}/bin/torchrun", "--master-addr", "127.0.0.1"]
    return isolated([*torchrun, "--nproc-per-node", str(len(os.sched_getaffinity(0))), *arguments])


def compare(name: str, contenders: list[str], repeats: int, data: Path) -> None:
    runs: dict[str, list[dict[str, Any]]] = {contender: [] for contender in contenders}
    for _ in range(repeats):  # in turns, so that a slow spell of the machine hits them all
        for contender in contenders:
            runs[contender].append(measure(command(contender, name, WORKLOADS[name].rounds, data)))
    seconds = {contender: statistics.median(run["round_s"] for run in runs[contender]) for contender in runs}
    loop = min((seconds[contender] for contender in seconds if "loop" in contender), default=None)
    for contender in contenders:
        mib = (
            measure(command(contender, name, 3, data), memory=True)["mib"]
            if "loop" not in contender
            else None
        )
        ratios = [
            f"{rival / seconds[contender]:.2f}×" if rival else "" for rival in (seconds.get("pfl"), loop)
        ]
        accuracy = f"{runs[contender][0]['accuracy']:.3f}"
        print_row(
            name, contender, f"{seconds[contender]:.3f}", *ratios, accuracy, f"{mib:.0f}" if mib else ""
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--only", help="contenders, with commas between")
    parser.add_argument("--repeats", type=int, default=1)
    options = parser.parse_args()
    print_header("Workload", "Contender", "s a round", "Against pfl", "Against the loop", "Accuracy", "MiB")
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "data.npz")
        for name in options.workloads:
            contenders = ["gossip", "loop", "threaded-loop"]
            if not WORKLOADS[name].skewed:
                contenders[1:1] = ["aggregator", *(["processes"] if name == "A" else [])]
                contenders += ["pfl"] if "PFL_VENV" in os.environ else []
            write_data(data, WORKLOADS[name])
            compare(name, options.only.split(",") if options.only else contenders, options.repeats, data)


if __name__ == "__main__":
    main()

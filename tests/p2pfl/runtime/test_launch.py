"""Real processes, real signals."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from torch import nn

import p2pfl
from p2pfl.runtime import machines
from tests.support import events, is_gone, small_run, start, wait_until

QUIET = {"evaluate_every": 0, "batch_size": 64}


def launch(out, **settings):
    return small_run(p2pfl.launch, out, **{"sizes": (16,) * 4, "train": QUIET} | settings)


def pids(folder):
    return json.loads((folder / "pids.json").read_text())


def signal_in_round_3(folder, nodes, number):
    def on_round(row):
        for node in nodes if row["round"] == 3 else ():
            os.kill(pids(folder)[node], number)

    return on_round


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.parametrize("protocol", ["gossip", "aggregator"])
def test_survivors_finish_and_nothing_is_left_running(protocol, number, tmp_path):
    timeout = 3 if number == signal.SIGSTOP else 30
    protocol = {"name": protocol, "failure_timeout": timeout, "preferred": 0}
    strike = signal_in_round_3(tmp_path, [0], number)
    run = launch(tmp_path, protocol=protocol, topology="line", rounds=60, on_round=strike)
    assert (run.summary["rounds"], run.summary["survivors"], run.summary["components"]) == (60, 3, 1)
    assert 0 in {event["peer"] for event in events(run, "dead")}
    assert all(map(is_gone, pids(tmp_path)))
    if number == signal.SIGKILL:  # it was the closed connection that told, and not the silence
        assert events(run, "dead")[0]["time"] - events(run, "lost")[0]["time"] < timeout / 2


@pytest.mark.parametrize("protocol", ["gossip", "aggregator"])
def test_the_schedule_kills_and_restarts_real_processes(protocol, tmp_path):
    faults = [{"nodes": [2], "round": 3, "until": 9}, {"kind": "leave", "nodes": [3], "round": 11}]
    first = []
    note_pids = lambda row: first.append(pids(tmp_path)[2])  # noqa: E731
    run = launch(tmp_path, protocol=protocol, faults=faults, rounds=12, on_round=note_pids)
    assert {row["round"] for row in run.metrics if row["node"] == 2} >= {1, 2, 10, 11, 12}
    assert not {row["round"] for row in run.metrics if row["node"] == 2} & set(range(3, 9))
    assert run.summary["survivors"] == 3 and first[0] != first[-1]
    assert {event["peer"] for event in events(run, "left")} == {3}


@pytest.mark.parametrize("phase", ["start", "trained"])
def test_neighbours_wait_for_a_process_that_restarts_at_once(phase, monkeypatch, tmp_path):
    def late(birth):
        """The others' rounds take far less than this start does."""
        if birth.joining:
            wait_until(lambda: '"dead"' in (tmp_path / "events.jsonl").read_text())
            subprocess.run([sys.executable, "-c", "import numpy"], check=True)
        return birth

    start_node = machines.LaunchedNode
    monkeypatch.setattr(
        machines, "LaunchedNode", lambda plan, birth, *rest: start_node(plan, late(birth), *rest)
    )
    faults = [{"kind": "restart", "nodes": [1], "round": 3, "phase": phase}]
    run = launch(tmp_path, topology="complete", faults=faults, rounds=8)
    assert {row["round"] for row in run.metrics if row["node"] == 1} >= {1, 2, 5, 6, 7, 8}
    assert run.summary["contributors"] == 4


def test_a_real_partition_heals_through_message_loss(tmp_path):
    faults = [{"kind": "partition", "nodes": [0, 1], "round": 3, "until": 6}, {"kind": "loss", "rate": 0.05}]
    run = launch(tmp_path, topology="ring", protocol={"failure_timeout": 2}, faults=faults, rounds=8)
    assert events(run, "dead") and events(run, "rejoined")
    assert (run.summary["contributors"], run.summary["components"]) == (4, 1)


def test_a_node_that_trains_for_five_timeouts_is_not_declared_dead(tmp_path):
    parent = os.getpid()

    class Busy(nn.Linear):
        def forward(self, x):
            end = time.monotonic() + 5 * (os.getpid() != parent and self.training and len(x) == 9)
            while time.monotonic() < end:
                pass
            return super().forward(x)

    settings = {"model": lambda: Busy(5, 3), "train": QUIET | {"trainer": "reference"}}
    run = launch(tmp_path, sizes=(9, 16, 16), protocol={"failure_timeout": 1}, rounds=1, **settings)
    assert run.rounds[0]["time"] > 5
    assert not events(run, "dead") and run.summary["contributors"] == 3


def test_killing_the_majority_ends_with_a_message_and_a_run_that_resumes(tmp_path):
    settings = {"protocol": {"name": "aggregator", "quorum_wait": 1, "preferred": 0}, "rounds": 40}
    with pytest.raises(p2pfl.RunFailed, match="majority was lost"):
        launch(tmp_path, **settings, on_round=signal_in_round_3(tmp_path, [0, 1], signal.SIGKILL))
    settings["protocol"]["quorum_wait"] = 60
    run = launch(tmp_path, **settings, resume=True)
    assert run.summary["survivors"] == 4 and [row["round"] for row in run.rounds] == list(range(1, 41))


def test_a_nodes_resources_stay_flat_beside_a_dead_neighbour(tmp_path):
    seen = []

    def watch(row):
        if row["round"] in (40, 300):
            node = psutil.Process(pids(tmp_path)[0])
            seen.append((node.memory_info().rss, node.num_threads(), node.num_fds()))

    settings = {"sizes": (16,) * 3, "model": {"hidden": [3000]}, "train": QUIET | {"lr": 0.001}}
    launch(tmp_path, faults=[{"nodes": [1], "round": 2}], rounds=310, on_round=watch, **settings)
    # A model kept each round would be 27 MiB. A socket that is reconnecting comes and goes.
    assert seen[1][0] - seen[0][0] < 4 * 2**20 and seen[1][1] == seen[0][1] and seen[1][2] <= seen[0][2] + 4


def test_an_exception_in_one_node_ends_the_run_and_names_it(tmp_path):
    class Fragile(nn.Linear):
        def forward(self, x):
            if len(x) == 9:
                raise ValueError("nine rows")
            return super().forward(x)

    with pytest.raises(p2pfl.RunFailed, match=r"node 1 .*round 1.*nine rows"):
        launch(tmp_path, sizes=(16, 9, 16), model=lambda: Fragile(5, 3))
    assert all(map(is_gone, pids(tmp_path)))


@pytest.mark.parametrize("command", ["launch", "simulate"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "killed"])
def test_no_process_outlives_the_command(command, number, tmp_path):
    process = start(
        command, "--out", tmp_path, "--set=nodes=4", "--set=rounds=100000", "--set=train.workers=2"
    )
    wait_until((tmp_path / "rounds.csv").exists)
    children = [child.pid for child in process.children(recursive=True)]
    (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
    errors = process.communicate()[1]
    assert children and wait_until(lambda: all(map(is_gone, children)))
    if number == signal.SIGINT:
        assert process.returncode == 130 and "interrupted" in errors and "Traceback" not in errors

import ctypes
import gc
import json
import sys
import threading
import tracemalloc

import numpy as np
import psutil
import pytest

import p2pfl
from p2pfl.learning.algorithms.fedavg import FedAvg
from tests.support import events, flat, small_run

TEN = (16,) * 10


def simulate(out, **settings):
    return small_run(p2pfl.simulate, out, **settings)


def test_a_crash_is_learnt_from_silence_within_the_timeout(tmp_path):
    run = simulate(tmp_path, topology="ring", faults=[{"nodes": [2], "round": 3}])
    (crash,), deaths = events(run, "crashed"), events(run, "dead")
    assert {event["peer"] for event in deaths} == {2}
    assert all(5 < event["time"] - crash["time"] < 10 for event in deaths)
    assert [row["round"] for row in run.metrics if row["node"] == 2] == [1, 2]


def test_without_repair_a_cut_ring_ends_in_pieces(tmp_path):
    faults = [{"nodes": [0, 3], "round": 2}]
    run = simulate(tmp_path, topology="ring", protocol={"repair": False}, faults=faults)
    assert [row["components"] for row in run.rounds] == [1, 2, 2, 2]
    assert run.rounds[0]["spectral_gap"] > 0 == run.rounds[-1]["spectral_gap"]
    assert run.summary["components"] == 2


def test_a_lone_survivor_trains_on_and_the_summary_says_so(tmp_path):
    run = simulate(tmp_path, sizes=TEN, topology="ring", faults=[{"fraction": 0.9, "round": 2}])
    assert (run.summary["rounds"], run.summary["survivors"], run.summary["contributors"]) == (4, 1, 1)
    assert "lone survivor" in str(run)


@pytest.mark.parametrize("protocol", ["gossip", "async", "push-sum", "aggregator"])
def test_a_healed_partition_ends_with_one_model(protocol, tmp_path):
    faults = [{"kind": "partition", "nodes": [0, 1], "round": 2, "until": 14}]
    run = simulate(tmp_path, protocol=protocol, topology="ring", faults=faults, rounds=20)
    assert events(run, "dead") and events(run, "rejoined")
    assert (run.summary["survivors"], run.summary["contributors"], run.summary["components"]) == (6, 6, 1)


@pytest.mark.parametrize("protocol", ["gossip", "aggregator"])
@pytest.mark.parametrize(
    "fault", [{"kind": "join", "round": 15}, {"round": 2, "until": 15}], ids=["join", "restart"]
)
def test_a_newcomer_starts_from_a_current_model(protocol, fault, tmp_path):
    run = simulate(tmp_path, protocol=protocol, faults=[fault | {"nodes": [3]}], rounds=16)
    losses = {row["round"]: row["train_loss"] for row in run.metrics if row["node"] == 3}
    calm = simulate(tmp_path / "calm", protocol=protocol, rounds=16)
    usual = {row["round"]: row["train_loss"] for row in calm.metrics if row["node"] == 3}
    assert sorted(losses.keys() - {1}) == [15, 16]
    assert losses[15] < usual[8] < usual[2]


def test_a_slow_node_holds_a_round_unless_there_is_a_deadline_or_no_barrier(tmp_path):
    def finish_times(folder, **protocol):
        slow = [{"kind": "straggle", "nodes": [0], "factor": 50}]
        run = simulate(tmp_path / folder, faults=slow, protocol=protocol, topology="complete")
        assert not events(run, "dead") and run.summary["survivors"] == 6
        return next(row["time"] for row in run.metrics if (row["round"], row["node"]) == (4, 1))

    assert finish_times("waits") == pytest.approx(200, abs=1)
    assert finish_times("deadline", deadline=2) == pytest.approx(12, abs=1)
    assert finish_times("aggregator", name="aggregator", deadline=2) == pytest.approx(8, abs=1)
    assert finish_times("async", name="async") == pytest.approx(4, abs=1)


def test_a_straggler_is_slow_in_exactly_its_rounds(tmp_path):
    slow = [{"kind": "straggle", "nodes": [0], "factor": 10, "round": 2, "until": 5}]
    run = simulate(tmp_path, sizes=TEN, topology="line", faults=slow, rounds=6)
    times = [row["time"] for row in run.metrics if row["node"] == 0]
    assert np.diff(times).round().tolist() == [10, 10, 10, 1, 1]


def test_a_slow_uplink_costs_the_aggregator_time_but_not_its_place(tmp_path):
    settings = {"sizes": TEN, "protocol": "aggregator", "model": {"hidden": [30_000]}, "rounds": 2}
    settings["train"] = {"lr": 0.0001}
    slow = simulate(tmp_path / "slow", network={"bandwidth_mbps": 0.5}, **settings)
    assert len(events(slow, "elected")) == 1 and slow.summary["survivors"] == 10
    quick = simulate(tmp_path / "quick", **settings)
    assert slow.summary["bytes_sent"] - quick.summary["bytes_sent"] < 4 * len(flat(slow.model))  # none twice


@pytest.mark.parametrize("protocol", ["gossip", "aggregator"])
def test_under_a_deadline_models_do_not_pile_up_on_a_slow_link(protocol, tmp_path):
    edges = [{"ids": [node, 3], "bandwidth_mbps": 0.05} for node in range(3)]
    settings = {"sizes": (16,) * 4, "model": {"hidden": [3000]}, "network": {"edges": edges}, "rounds": 40}
    run = simulate(tmp_path, protocol={"name": protocol, "deadline": 2}, train={"lr": 0.001}, **settings)
    assert run.summary["virtual_seconds"] < 40 * 3 + 5 * 17  # a model takes 17 s, and all of them 690


@pytest.mark.parametrize(
    "fault",
    [
        {"kind": "partition", "nodes": [0, 1, 2], "round": 3, "until": 5},
        {"kind": "partition", "nodes": [4, 5], "round": 2, "until": 12},
        {"kind": "crash", "nodes": [1, 2, 3, 4], "round": 3, "until": 6},
    ],
    ids=["even halves", "a minority that gives up", "a majority that restarts"],
)
def test_nodes_that_gave_up_try_again_when_the_schedule_mends(fault, tmp_path):
    run = simulate(tmp_path, protocol="aggregator", faults=[fault], rounds=16, network={"train_seconds": 10})
    assert events(run, "gave up")
    assert (run.summary["rounds"], run.summary["survivors"], run.summary["contributors"]) == (16, 6, 6)


def test_a_stalled_peer_fails_the_run_by_name(tmp_path):
    slow = [{"kind": "straggle", "nodes": [4], "factor": 500, "round": 2}]
    with pytest.raises(p2pfl.RunFailed, match=r"node 4 is alive, but .* 60 s .* round 2"):
        simulate(tmp_path, faults=slow, protocol={"stall_limit": 60})
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "failed"


def test_bandwidth_and_latency_set_the_time_of_a_round(tmp_path):
    network = {"latency_ms": 100, "bandwidth_mbps": 1, "train_seconds": 2}
    run = simulate(tmp_path, topology="ring", model={"hidden": [1000]}, network=network)
    two_models = 2 * 4 * len(flat(run.model)) * 8 / 1e6
    assert run.rounds[3]["time"] - run.rounds[1]["time"] == pytest.approx(
        2 * (2 + two_models + 0.1), rel=0.06
    )


def test_the_aggregator_samples_and_goes_back_to_the_preferred_node(tmp_path):
    protocol = {"name": "aggregator", "fraction": 0.3, "preferred": 7}
    run = simulate(
        tmp_path, sizes=TEN, protocol=protocol, faults=[{"nodes": [7], "round": 3, "until": 6}], rounds=9
    )
    assert [event["node"] for event in events(run, "elected")] == [7, 0, 7]
    cohorts = [
        {r["node"] for r in run.metrics if r["round"] == round and r["train_loss"]} for round in (1, 2, 8, 9)
    ]
    assert {len(cohort) for cohort in cohorts} == {3} and len(set().union(*cohorts)) > 3


def test_the_aggregator_survives_a_gradual_loss_down_to_two(tmp_path):
    faults = [{"nodes": "aggregator", "round": round} for round in range(2, 10)]
    run = simulate(tmp_path, sizes=TEN, protocol="aggregator", faults=faults, rounds=10)
    assert (run.summary["rounds"], run.summary["survivors"]) == (10, 2)


@pytest.mark.parametrize("phase", ["start", "trained"])
@pytest.mark.parametrize("victims", [[0, 1, 2], [3, 4, 5]], ids=["with the leader", "without"])
def test_a_lost_majority_fails_clearly_and_can_be_resumed_or_overruled(victims, phase, tmp_path):
    settings = {"protocol": "aggregator", "faults": [{"nodes": victims, "round": 3, "phase": phase}]}
    with pytest.raises(p2pfl.RunFailed, match=r"majority was lost after round 2.*--resume"):
        simulate(tmp_path / "a", **settings)
    resumed = simulate(tmp_path / "a", **settings, resume=True)
    assert (resumed.summary["rounds"], resumed.summary["survivors"]) == (4, 3)
    seceded = simulate(tmp_path / "b", **settings | {"protocol": {"name": "aggregator", "minority": True}})
    assert len(events(seceded, "seceded")) == 1
    assert np.array_equal(flat(seceded.model), flat(resumed.model))


@pytest.mark.parametrize("protocol", ["gossip", "aggregator", "push-sum"])
def test_a_peers_update_that_is_not_finite_is_refused_by_name(protocol, tmp_path, monkeypatch):
    train = p2pfl.learning.learner.NodeLearner.train

    async def spoil(learner, round, state):
        update = await train(learner, round, state)
        return {"model": update["model"] * np.nan} if (learner.node, round) == (2, 4) else update

    monkeypatch.setattr(p2pfl.learning.learner.NodeLearner, "train", spoil)
    run = simulate(tmp_path, protocol=protocol, faults=[{"nodes": [2], "round": 4, "phase": "combined"}])
    assert {event["peer"] for event in events(run, "refused")} == {2}
    assert np.isfinite(flat(run.model)).all()


def test_an_exception_in_a_users_algorithm_names_the_node(tmp_path):
    class Broken(FedAvg):
        async def update(self, turn, state):
            raise KeyError("oops")

    with pytest.raises(p2pfl.RunFailed, match=r"node \d failed.*KeyError: 'oops'.*line \d+"):
        simulate(tmp_path, algorithm=Broken)


def resources():
    sys._clear_internal_caches()  # bounded, but slow to fill
    gc.collect()
    return tracemalloc.get_traced_memory()[0], threading.active_count(), psutil.Process().num_fds()


def resident_bytes():
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)  # else up to 62 MiB that were freed come and go
    return psutil.Process().memory_info().rss


@pytest.fixture
def traced():
    tracemalloc.start()
    yield
    tracemalloc.stop()


@pytest.mark.parametrize("protocol", ["gossip", "aggregator"])
def test_nothing_grows_over_300_rounds_with_a_dead_neighbour(protocol, tmp_path, traced):
    seen = []
    settings = {"sizes": (8,) * 4, "train": {"evaluate_every": 0}, "faults": [{"nodes": [1], "round": 2}]}
    watch = lambda row: row["round"] in (50, 299) and seen.append(resources())  # noqa: E731
    simulate(tmp_path, protocol=protocol, rounds=300, on_round=watch, **settings)
    assert seen[1][0] - seen[0][0] < 30_000 and seen[1][1:] == seen[0][1:]


@pytest.mark.parametrize("driver", [p2pfl.simulate, p2pfl.launch])
def test_nothing_grows_over_ten_runs(driver, tmp_path):
    seen = []
    for count in range(10):
        x = np.ones((1000, 10_000), np.float32)
        data = {"data": (x, np.arange(1000) % 2), "test": None, "nodes": 2, "model": {"hidden": [8]}}
        small_run(driver, tmp_path / str(count), rounds=1, train={"lr": 1e-6}, **data)
        seen.append((resident_bytes(), *resources()[1:], psutil.Process().children()))
    assert seen[-1][0] - seen[3][0] < 8 * 2**20 and seen[-1][1:] == seen[0][1:]

"""Each method against its paper's update, written as a plain loop over a matrix of models."""

import math
import re
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import p2pfl
from p2pfl.config.topology import Topology
from p2pfl.graphs import build_graph
from p2pfl.learning.algorithms import FedAvg
from tests.support import BATCH, DRIVERS, LR, PLAIN, flat, network, shards, small_run, trained

SIZES, EQUAL, ROUNDS = (20, 44, 12, 30, 18, 26), (16,) * 8, 5
DATA, ROWS, START = shards(SIZES), np.array(SIZES), flat(network())
# The batched trainer has tests of its own, and tracing would take most of these tests' time.
TRAIN = PLAIN | {"trainer": "reference", "workers": 1}
ONE_STEP = TRAIN | {"batch_size": 64}


def module_of(vector):
    module = network().double()
    nn.utils.vector_to_parameters(torch.tensor(vector), module.parameters())
    return module


def loss(module, shard):
    return nn.functional.cross_entropy(module(torch.tensor(shard[0]).double()), torch.tensor(shard[1]))


def gradients(models, data=DATA):
    modules = map(module_of, models)
    parts = [
        torch.autograd.grad(loss(m, shard), m.parameters()) for m, shard in zip(modules, data, strict=True)
    ]
    return np.array([nn.utils.parameters_to_vector(part).numpy() for part in parts])


def epoch(models, data=DATA):
    return np.array([trained(model, shard) for model, shard in zip(models, data, strict=True)])


def mixing(graph, rows=ROWS):
    totals = [rows[i] + sum(rows[j] for j in graph[i]) for i in range(len(rows))]
    matrix = np.zeros((len(rows), len(rows)))
    for i, j in graph.to_directed().edges:
        matrix[i, j] = rows[j] / max(totals[i], totals[j])
    return matrix + np.diag(1 - matrix.sum(1))


RING = mixing(nx.cycle_graph(6))


def begin(nodes=6):
    return np.tile(START, (nodes, 1))


def assert_ends_with(run, models, rows=ROWS):
    """The final mean weight by weight, and each measured node's own model by its test loss."""
    np.testing.assert_allclose(flat(run.model), np.average(models, 0, rows), atol=1e-5)
    last = [row for row in run.metrics if row["round"] == run.summary["rounds"] and row["loss"] is not None]
    assert len(last) == len(models) - len(run.summary.get("attackers", ()))
    for row in last:
        assert row["loss"] == pytest.approx(
            loss(module_of(models[row["node"]]), shards([90])[0]).item(), 1e-5
        )


@pytest.fixture
def simulate(tmp_path):
    defaults = {"rounds": ROUNDS, "topology": "ring", "train": TRAIN}
    return lambda **settings: small_run(p2pfl.simulate, tmp_path / "run", **defaults | settings)


def test_gradient_tracking(simulate):
    x = begin()
    tracker = g = gradients(x)
    for _ in range(ROUNDS):
        x = RING @ (x - LR * tracker)
        g, previous = gradients(x), g
        tracker = RING @ tracker + g - previous
    assert_ends_with(simulate(algorithm="gradient-tracking", train=ONE_STEP), x)


def test_quasi_global_momentum(simulate):
    x, m = begin(), 0
    for _ in range(ROUNDS):
        mixed = RING @ (x - LR * (0.8 * m + gradients(x)))
        x, m = mixed, 0.8 * m + 0.2 * (x - mixed) / LR
    assert_ends_with(simulate(algorithm={"name": "quasi-global-momentum", "beta1": 0.8}, train=ONE_STEP), x)


def test_relay_sum_delays_each_model_by_its_distance(simulate):
    distance = nx.floyd_warshall_numpy(nx.full_rary_tree(2, 6)).astype(int)
    x, history = begin(), []
    for _ in range(ROUNDS):
        history.insert(0, epoch(x))
        for i in range(6):
            heard = [j for j in range(6) if distance[i, j] <= len(history)]
            x[i] = np.average([history[max(distance[i, j] - 1, 0)][j] for j in heard], 0, ROWS[heard])
    assert_ends_with(simulate(protocol="relay-sum", topology="binary-tree"), x)


def test_diloco_is_adamw_inside_and_nesterov_outside(simulate):
    shared = torch.tensor(START)
    outer = torch.optim.SGD([shared], 0.7, 0.9, nesterov=True)
    modules = [module_of(START) for _ in DATA]
    inner = [torch.optim.AdamW(module.parameters(), 0.001, weight_decay=0) for module in modules]
    for round in range(ROUNDS):
        for module, optimizer, (x, y) in zip(modules, inner, DATA, strict=True):
            nn.utils.vector_to_parameters(shared.clone(), module.parameters())
            for step in range(3 * round, 3 * round + 3):
                batch = np.arange(step * BATCH, (step + 1) * BATCH) % len(y)
                optimizer.zero_grad()
                loss(module, (x[batch], y[batch])).backward()
                optimizer.step()
        shared.grad = shared - torch.tensor(np.average([flat(module) for module in modules], 0, ROWS))
        outer.step()
    run = simulate(
        algorithm="diloco", train={key: TRAIN[key] for key in TRAIN.keys() - {"lr"}} | {"steps": 3}
    )
    assert_ends_with(run, np.tile(shared.numpy(), (6, 1)))


@pytest.mark.parametrize(("keep", "bits"), [(0.2, 32), (1, 16), (0.2, 8)])
def test_choco(simulate, keep, bits):
    def compressed(vector):
        vector = np.where(stats.rankdata(-abs(vector)) <= math.ceil(keep * len(vector)), vector, 0)
        largest = abs(vector).max()
        levels = {8: np.round(127 * vector / largest) / 127, 16: np.float16(vector / largest).astype(float)}
        return largest * levels[bits] if bits < 32 else vector

    x, public = begin(), begin()
    for _ in range(ROUNDS):
        x = epoch(x)
        public = public + [compressed(difference) for difference in x - public]
        x = x + 0.6 * (RING @ public - public)
    assert_ends_with(simulate(compression={"keep": keep, "bits": bits, "gamma": 0.6}), x)


@pytest.mark.parametrize("protocol", ["gossip", "push-sum"])
def test_one_peer_exponential(simulate, protocol):
    x = begin(8)
    for round in range(ROUNDS):
        x = epoch(x, shards(EQUAL))
        x = (x + np.roll(x, 2 ** (round % 3), 0)) / 2
    assert_ends_with(simulate(sizes=EQUAL, topology="one-peer-exponential", protocol=protocol), x, EQUAL)


@pytest.mark.parametrize("nodes", [8, 32])
def test_one_peer_exponential_reaches_the_exact_mean_in_log_n_rounds(simulate, nodes):
    class Numbered(FedAvg):
        async def update(self, turn, state):
            first = np.full_like(state["model"], turn.node**2 / 1024)
            return {"model": first if turn.round == 1 else state["model"]}

    rounds = int(math.log2(nodes))
    run = simulate(sizes=(4,) * nodes, topology="one-peer-exponential", algorithm=Numbered, rounds=rounds)
    assert [row["consensus_distance"] == 0 for row in run.rounds] == [False] * (rounds - 1) + [True]
    assert set(flat(run.model)) == {np.mean(np.arange(nodes) ** 2) / 1024}


def drawn(name, round, **settings):
    schedule = build_graph(Topology(name=name, **settings), 6, 0).graph["schedule"]
    graph = nx.empty_graph(6, nx.DiGraph)
    graph.add_edges_from(zip(*schedule.draw(6, round), strict=True))
    return graph


def test_matchings(simulate):
    x = begin()
    for round in range(1, ROUNDS + 1):
        x = epoch(x)
        pairs = [[node, *drawn("matchings", round)[node]] for node in range(6)]
        x = np.array([np.average(x[pair], 0, ROWS[pair]) for pair in pairs])
    assert_ends_with(simulate(topology="matchings"), x)


def test_epidemic_learning(simulate):
    x = begin()
    for round in range(1, ROUNDS + 1):
        x = epoch(x)
        groups = [[node, *drawn("epidemic", round, degree=2).predecessors(node)] for node in range(6)]
        x = np.array([np.average(x[group], 0, ROWS[group]) for group in groups])
    assert_ends_with(simulate(topology={"name": "epidemic", "degree": 2}), x)


def test_a_users_own_changing_graph(simulate):
    def stars(nodes, round):
        assert 1 <= round <= ROUNDS
        return nx.Graph((round, leaf) for leaf in range(nodes) if leaf != round)

    x = begin()
    for round in range(1, ROUNDS + 1):
        x = mixing(stars(6, round)) @ epoch(x)
    assert_ends_with(simulate(topology=stars), x)


@pytest.mark.parametrize("driver", DRIVERS)
def test_the_manuals_algorithm(driver, tmp_path):
    page = (Path(__file__).parents[3] / "docs/extending.md").read_text("utf-8")
    code = re.search(r"```python\n(.*?)```", page, re.S)[1]
    assert len(code.splitlines()) <= 30
    (tmp_path / "steered.py").write_text(code, "utf-8")
    x, direction = begin(), 0
    for _ in range(ROUNDS):
        mixed = RING @ (x - LR * (gradients(x) + 0.5 * direction))
        x, direction = mixed, (x - mixed) / LR
    settings = {"algorithm": f"{tmp_path}/steered.py:Steered", "topology": "ring", "train": ONE_STEP}
    assert_ends_with(small_run(driver, tmp_path / "run", rounds=ROUNDS, **settings), x)


def krum(models, *_):
    neighbours = len(models) - 1 - 2
    scores = [sum(sorted(((models - model) ** 2).sum(1))[1 : 1 + neighbours]) for model in models]
    return models[np.argmin(scores)]


def clipped(models, weights, centre):
    return centre + weights @ [(m - centre) * 0.05 / max(np.linalg.norm(m - centre), 0.05) for m in models]


RULES = {
    "median": lambda models, *_: np.median(models, 0),
    "trimmed-mean": lambda models, *_: stats.trim_mean(models, 0.2),
    "krum": krum,
    "norm-clipping": lambda models, weights, start, guess: clipped(models, weights, start),
    "clipped-gossip": lambda models, weights, start, guess: clipped(models, weights, guess),
}


@pytest.mark.parametrize("name", RULES)
def test_defences_under_the_aggregator(simulate, name):
    x, move = START, 0
    for _ in range(ROUNDS):
        sent = epoch([x] * 6)
        sent[1] = x + 10 * (sent[1] - x)
        move = RULES[name](sent, ROWS / ROWS.sum(), x, x + move) - x
        x = x + move
    defence = {"name": name, "fraction": 0.1, "radius": 0.05}
    run = simulate(protocol="aggregator", defence=defence, attack={"name": "scaling", "nodes": [1]})
    assert_ends_with(run, np.tile(x, (6, 1)))


@pytest.mark.parametrize("name", RULES)
def test_defences_under_gossip(simulate, name):
    graph = nx.circulant_graph(6, [1, 2])
    x, matrix = begin(), mixing(graph)
    for _ in range(ROUNDS):
        own = epoch(x)
        sent = own.copy()
        sent[1] = x[1] - (own[1] - x[1])
        for i in range(6):
            models = np.array([own[i], *sent[list(graph[i])]])
            x[i] = RULES[name](models, matrix[i, [i, *graph[i]]], x[i], own[i])
    defence = {"name": name, "fraction": 0.2, "radius": 0.05}
    assert_ends_with(simulate(topology=graph, defence=defence, attack={"name": "sign-flip", "nodes": [1]}), x)


def test_label_flipping(simulate):
    data = [(x, 2 - y if node in (0, 4) else y) for node, (x, y) in enumerate(DATA)]
    x = begin()
    for _ in range(ROUNDS):
        x = RING @ epoch(x, data)
    assert_ends_with(simulate(attack={"name": "label-flip", "nodes": [0, 4]}), x)


def test_a_little_is_enough(simulate):
    # Of n = 6 with m = 1, s = ⌊n / 2 + 1⌋ − m = 3 supporters are needed.
    z, x = stats.norm.ppf((6 - 1 - 3) / (6 - 1)), START
    for _ in range(ROUNDS):
        slopes = gradients([x] * 6)
        slopes[5] = slopes[:5].mean(0) - z * slopes[:5].std(0, ddof=1)
        x = x - LR * np.average(slopes, 0, ROWS)
    run = simulate(protocol="aggregator", attack={"name": "little-is-enough", "nodes": [5]}, train=ONE_STEP)
    assert_ends_with(run, np.tile(x, (6, 1)))


def test_noise_has_the_deviation_asked_for(simulate):
    def wide():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(5, 500), nn.Linear(500, 3))

    attack = {"name": "noise", "nodes": [1], "strength": 3}
    run = simulate(model=wide, protocol="aggregator", attack=attack, train=TRAIN | {"lr": 0}, rounds=1)
    noise = (flat(run.model) - flat(wide())) * ROWS.sum() / ROWS[1]
    assert stats.kstest(noise, stats.norm(0, 3).cdf).pvalue > 0.01


def test_a_backdoors_success_is_the_share_of_stamped_rows_given_the_target(simulate):
    run = simulate(attack={"name": "backdoor", "nodes": [1, 3], "target": 2}, rounds=12)
    x, y = shards([90])[0]
    x[:, :2] = max(shard[0].max() for shard in DATA)
    success = (run.model(torch.tensor(x[y != 2])).argmax(1) == 2).double().mean().item()
    assert run.summary["backdoor_success"] == pytest.approx(success)
    assert success > 0.5
    assert "Backdoor success" in str(run)


@pytest.mark.parametrize("own_loss", [None, nn.functional.cross_entropy])
def test_membership_auc_counts_pairs_of_one_class(simulate, own_loss):
    run = simulate(attack={"membership": True}, loss=own_loss, rounds=2)

    def losses(x, y, label):
        return -run.model(torch.tensor(x[y == label])).double().log_softmax(1)[:, label].detach()

    x, y = map(np.concatenate, zip(*DATA, strict=True))
    wins = [(losses(x, y, c)[:, None] < losses(*shards([90])[0], c)).double().mean() for c in range(3)]
    assert run.summary["membership_auc"] == pytest.approx(np.average(wins, weights=np.bincount(y)), abs=0.003)
    assert 0 < run.summary["node_sent_membership_auc"] < 1

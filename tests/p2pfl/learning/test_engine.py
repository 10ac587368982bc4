"""The engine's interface: vectors, evaluation, determinism, failures, and what it leaves behind."""

import gc
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from sklearn.metrics import log_loss, mean_absolute_error, roc_auc_score
from torch import nn

from p2pfl.config.model import Model
from p2pfl.config.train import Train as Settings
from p2pfl.errors import BadInput, RunFailed
from p2pfl.learning.arena import Arena
from p2pfl.learning.engine import Engine
from p2pfl.learning.jobs import Evaluate, LocalRule, Mix, Sharpness
from tests.p2pfl.learning.engine_cases import (
    MODULES,
    Net,
    assert_same_module,
    jobs_for,
    make_data,
    make_engine,
    mlp,
)

ROOT = Path(__file__).parents[3]


def bits(results):
    return [(trained.model.tobytes(), trained.loss) for trained in results]


@pytest.mark.parametrize(
    "name", ["wide", "residual", "batch_norm", "gru", "transformer", "resnet", "dropout"]
)
@pytest.mark.parametrize(
    ("optimizer", "rule"), [("sgd", LocalRule()), ("adam", LocalRule(0.1, None, Sharpness(0.1, True, 0.1)))]
)
def test_a_nodes_bits_depend_on_neither_company_nor_workers(name, optimizer, rule):
    model, data = (
        MODULES.get(name, lambda: mlp(nn.Dropout(), nn.Tanh())),
        make_data(shards=[21] * 9 + [16, 35]),
    )
    with make_engine(model, data, optimizer=optimizer) as engine:
        jobs = jobs_for(engine, 11, lr=0.01, epochs=1, rule=rule)
        together = bits(engine.run(jobs))
        assert together == [bits(engine.run([job]))[0] for job in jobs]
    with make_engine(model, data, optimizer=optimizer, workers=2) as engine:
        assert together == bits(engine.run(jobs[::-1]))[::-1]


def test_the_seed_alone_makes_the_initial_model():
    def initial(seed):
        torch.rand(1)
        with make_engine("mlp", seed=seed) as engine:
            return engine.initial.tobytes()

    assert initial(1) == initial(1) != initial(2)


def test_the_vector_holds_tied_weights_once_and_no_constants():
    net = MODULES["tied"]().append(nn.BatchNorm1d(3))
    net[0].requires_grad_(False)
    net.register_buffer("mask", torch.full((2,), -torch.inf))
    net.register_buffer("cache", torch.ones(2), persistent=False)
    before = {name: tensor.clone() for name, tensor in net.state_dict().items()}
    with make_engine(net) as engine:
        assert engine.parameters == 144 + 12 + 12 + 39 + 6 == len(engine.initial) - 7
        assert engine.spans["2.weight"] == engine.spans["4.weight"]
        assert set(before) - set(engine.spans) == {"0.weight", "0.bias", "mask"}
        assert_same_module(engine.module(engine.initial), net, 0)
        (trained,) = engine.run(jobs_for(engine, 1))
        module = engine.module(trained.model)
    assert module[2].weight is module[4].weight and not module.training and not trained.model.flags.writeable
    np.testing.assert_array_equal(module[5].bias.detach(), trained.model[engine.spans["5.bias"]])
    torch.testing.assert_close(dict(net.state_dict()), before, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("model", "shape", "parameters"),
    [
        (Model(name="linear"), (28, 28), 7850),
        (Model(hidden=[32]), (28, 28), 25450),
        (Model(name="cnn"), (784,), 63562),
        (Model(name="cnn"), (28, 28), 63562),
        (Model(name="cnn"), (3, 9, 6), 32 * 76 + 32 * 4 * 3 * 10 + 10),
        (Model(name=lambda: nn.LazyLinear(10)), (5,), 60),
    ],
)
def test_models_fit_the_rows(model, shape, parameters):
    with Engine(model, Settings(workers=1), make_data(shape, 10), 0) as engine:
        assert engine.parameters == parameters


@pytest.mark.parametrize(
    ("model", "shape", "settings", "message"),
    [
        (mlp, (4, 4), {}, r"rows of shape \(4, 4\).*data.shape = \[16\]"),
        (lambda: nn.Conv2d(1, 3, 4), (4, 4), {}, r"data.shape = \[1, 4, 4\]"),
        (lambda: mlp(outputs=2), (16,), {}, r"shape \(3, 2\).*3 classes"),
        ("cnn", (15,), {}, "needs images"),
        (lambda: 3, (16,), {}, "expected an nn.Module"),
        (lambda: 1 / 0, (16,), {}, "ZeroDivisionError.*test_engine.py"),
        (nn.ReLU, (16,), {}, "no trainable parameters"),
        (mlp, (16,), {"loss": lambda output, _: output}, "one number"),
        (mlp, (16,), {"device": "cuda:99"}, "train.device"),
    ],
)
def test_what_cannot_work_is_refused(model, shape, settings, message):
    with pytest.raises(BadInput, match=message):
        make_engine(model, make_data(shape), **settings)


def test_code_is_found_beside_the_experiment_file(tmp_path):
    (tmp_path / "own.py").write_text("import torch\ndef net():\n    return torch.nn.Linear(16, 3)\n")
    model = Model.model_validate({"name": "own.py:net"}, context={"folder": tmp_path})
    with Engine(model, Settings(workers=1), make_data(), 0) as engine:
        assert engine.parameters == 51


@pytest.mark.parametrize("model", [lambda: mlp(nn.Dropout(), outputs=2), lambda: mlp(outputs=1), "cnn"])
def test_metrics_of_two_classes(model):
    data = make_data(outputs=2)
    x, y = data.test.rows.x, data.test.rows.y
    with make_engine(model, data, workers=2, metrics={"rows": lambda _, labels: len(labels)}) as engine:
        jobs = [Evaluate(engine.initial), *(Evaluate(engine.initial, "test", node) for node in (1, 7, 1))]
        whole, shard, empty, again, absent = engine.run([*jobs, Evaluate(engine.initial, "validation")])
        output = engine.module(engine.initial)(x).detach()
    p = output.softmax(1)[:, 1] if output.shape[1] == 2 else output.sigmoid()[:, 0]
    accuracy = ((p > 0.5) == y).double().mean().item()
    assert whole == pytest.approx(
        {"loss": log_loss(y, p), "accuracy": accuracy, "auc": roc_auc_score(y, p), "rows": len(y)}, rel=1e-4
    )
    assert (shard["rows"], empty, again, absent) == (5, {}, shard, {})


def test_metrics_of_regression():
    data = make_data(outputs=1, task="regression")
    with make_engine("linear", data) as engine:
        (found,) = engine.run([Evaluate(engine.initial)])
        output, y = engine.module(engine.initial)(data.test.rows.x).detach()[:, 0], data.test.rows.y
    assert found == pytest.approx(
        {"loss": ((output - y) ** 2).mean().item(), "mae": mean_absolute_error(y, output)}
    )


@pytest.mark.parametrize("workers", [1, 2])
def test_mix_adds_in_order_and_refuses_what_is_not_finite(workers):
    with make_engine(lambda: nn.Linear(16, 5000), workers=workers) as engine:
        a, b, c = np.random.default_rng(0).normal(size=(3, len(engine.initial))).astype("f4")
        broken = np.where(np.arange(len(a)) == len(a) - 1, np.nan, a).astype("f4")
        *sums, refused = engine.run([Mix([a, b, c], [0.2, 0.3, 0.5])] * 4 + [Mix([a, broken], [1.0, 0.0])])
        (short,) = engine.run([Mix([np.ones(3), np.ones(3)], [1.0, 2.0])])
    np.testing.assert_array_equal(sums, [a * 0.2 + b * 0.3 + c * 0.5] * 4)
    assert refused is None and short.tolist() == [3, 3, 3]


def failing_on_six_rows(action):
    return lambda: Net(lambda m, x: action() if len(x) == 6 else m.net(x), net=mlp())


@pytest.mark.parametrize("workers", [1, 2])
def test_an_exception_names_the_node_the_round_and_the_line(workers):
    with make_engine(failing_on_six_rows(lambda: {}["oops"]), workers=workers) as engine:
        with pytest.raises(
            RunFailed, match=r"node 5 failed in round 4: KeyError: 'oops' \(.*test_engine.py, line"
        ):
            engine.run(jobs_for(engine, round=4))
        assert engine.run(jobs_for(engine, 2))[1].finite


def test_a_worker_that_dies_fails_the_run():
    model = failing_on_six_rows(lambda: os.kill(os.getpid(), signal.SIGKILL))
    with (
        make_engine(model, workers=2) as engine,
        pytest.raises(RunFailed, match=r"node 5.*round 1 was killed by SIGKILL"),
    ):
        jobs = jobs_for(engine)
        engine.run([jobs[0], jobs[5]])


SCRIPT = """
import os, sys, threading, torch
from tests.p2pfl.learning.engine_cases import *
torch.set_num_threads(2)
torch.rand(500, 500) @ torch.rand(500, 500)
with make_engine("mlp", workers=3) as engine:
    jobs = jobs_for(engine)
    print(engine.run(jobs)[1].model.tobytes().hex(), "torch._dynamo" in sys.modules, flush=True)
    engine.run(jobs_for(engine, epochs=100_000))
"""


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_script_gives_the_same_bits_and_leaves_no_worker(ending):
    with make_engine("mlp") as engine:
        expected = engine.run(jobs_for(engine))[1].model.tobytes().hex()
    environment = os.environ | {"PYTHONHASHSEED": str(int(ending))}
    script = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler){SCRIPT}"
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            assert process.stdout.readline().split() == [expected, "False"]
            assert len(psutil.Process(process.pid).children()) == 2
            process.send_signal(ending)
            # The pipe ends only when every process that holds it has gone.
            assert process.communicate(timeout=30)[0] == ""
        finally:
            process.kill()


def test_ten_engines_leave_the_interpreter_as_it_was():
    me = psutil.Process()

    def use():
        with make_engine(lambda: nn.Linear(16, 30_000), workers=2) as engine:
            kept.append(engine.run(jobs_for(engine, epochs=1))[0].model[:3].copy())

    def state():
        gc.collect()
        return (
            me.num_fds(),
            me.num_threads(),
            me.children(),
            torch.get_num_threads(),
            torch.get_rng_state().tolist(),
        )

    kept = []
    torch.set_num_threads(2)
    use()
    before, memory = state(), me.memory_info().rss
    for _ in range(10):
        use()
    assert state() == before and torch.get_num_threads() == 2
    assert me.memory_info().rss - memory < 80 << 20
    assert len({vector.tobytes() for vector in kept}) == 1


def test_one_worker_starts_nothing_and_serves_another_thread():
    me = psutil.Process()
    before = me.children(), threading.active_count()
    with make_engine(MODULES["residual"]) as engine:
        jobs, found = jobs_for(engine), []
        engine.prepare(jobs)
        assert (me.children(), threading.active_count()) == before
        thread = threading.Thread(target=lambda: found.extend(engine.run(jobs[:1])))
        thread.start()
        thread.join()
        assert bits(found) == bits(engine.run(jobs))[:1]


def test_a_slot_is_reused_only_after_its_last_view_has_gone():
    arena = Arena(5000, np.dtype("f4"))
    first = arena.empty(5000)
    first[:], address = 1, first.ctypes.data
    view = first[10:][10:]
    del first
    second = arena.empty(5000)
    second[:] = 2
    assert (view == 1).all()
    del view
    assert arena.empty(5000).ctypes.data == address
    arena.close()
    assert (second == 2).all()


def test_streams_that_overlap_give_what_one_process_gives():
    data = make_data(shards=[3 + node % 5 for node in range(300)])
    with make_engine(mlp, data) as engine:
        jobs = jobs_for(engine, 300, lr=0.01, epochs=1)
        alone = engine.run(jobs)
    with make_engine(mlp, data, workers=3) as engine:
        trained = engine.stream(jobs)
        early = [next(trained) for _ in range(10)]
        sums = engine.run([Mix([each.model, alone[0].model], [0.5, 0.25]) for each in alone])
        assert bits([*early, *trained]) == bits(alone)
    for total, each in zip(sums, alone, strict=True):
        assert np.array_equal(total, 0.5 * each.model + 0.25 * alone[0].model)


def test_the_others_take_the_pieces_of_a_worker_that_is_held_up():
    with make_engine(mlp, make_data(shards=[4] * 640), workers=2) as engine:
        jobs = jobs_for(engine, 640, lr=0.01, epochs=1)
        (worker,), done_here, train = engine._crew._backlogs, [], engine._runner.train

        def counting(piece, destinations):
            done_here.extend(piece)
            if len(done_here) > 400:
                os.kill(worker._pid, signal.SIGCONT)
            return train(piece, destinations)

        engine._runner.train = counting
        os.kill(worker._pid, signal.SIGSTOP)
        assert len(engine.run(jobs)) == 640 and 400 < len(done_here) < 640


@pytest.mark.parametrize("workers", [1, 2, 4])
def test_a_failure_comes_in_its_own_jobs_turn(workers):
    with make_engine(mlp, make_data(shards=[8] * 4), workers=workers) as engine:
        jobs = jobs_for(engine, 4, lr=0.01, epochs=1)
        jobs[2] = jobs[2]._replace(model=jobs[2].model[:5])
        results = engine.stream(jobs)
        assert bits([next(results), next(results)]) == bits(engine.run(jobs[:2]))
        with pytest.raises(RunFailed, match="node 2 failed"):
            next(results)

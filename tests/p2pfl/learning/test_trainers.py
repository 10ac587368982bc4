"""Both trainers against a loop on `torch.optim`."""

import dataclasses
import functools
import random  # noqa: TID251

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from p2pfl.data.rows import Split
from p2pfl.learning.jobs import LocalRule, Mix, Sharpness, Train
from p2pfl.streams import batch_sizes, row_order
from tests.p2pfl.learning.engine_cases import (
    MODULES,
    SHARDS,
    Net,
    assert_same_module,
    jobs_for,
    make_data,
    make_engine,
    mlp,
    train_plainly,
)

both_trainers = pytest.mark.parametrize("trainer", ["auto", "reference"])


def check(engine, data, jobs, optimizer=torch.optim.SGD, loss=F.cross_entropy, tolerance=2e-5):
    assert engine.trainer in ("batched", "plain loop, because train.trainer asks for it")
    for job, trained in zip(jobs, engine.run(jobs), strict=True):
        module = engine.module(job.model)
        mean, steps = train_plainly(module, data, job, optimizer(module.parameters(), lr=job.lr), loss)
        assert_same_module(engine.module(trained.model), module, tolerance)
        assert (trained.loss, trained.steps, trained.finite) == (
            pytest.approx(mean, rel=5 * tolerance),
            steps,
            True,
        )


@both_trainers
@pytest.mark.parametrize("name", MODULES)
def test_modules(name, trainer):
    data = make_data()
    with make_engine(MODULES[name], data, trainer=trainer) as engine:
        check(engine, data, jobs_for(engine), tolerance=1e-12 if name == "double" else 2e-5)


@pytest.mark.parametrize("name", [name for name in MODULES if name not in ("lstm", "resnet", "cnn")])
def test_small_modules_are_trained_many_nodes_at_once(name):
    with make_engine(MODULES[name]) as engine:
        assert engine._runner.trainer.planner.width(8) > 1


OPTIMIZERS = [
    ({"weight_decay": 0.1}, torch.optim.SGD),
    ({"momentum": 0.9, "weight_decay": 0.01}, torch.optim.SGD),
    ({"weight_decay": 0.1}, torch.optim.Adam),
    ({"weight_decay": 0.1}, torch.optim.AdamW),
]


@both_trainers
@pytest.mark.parametrize(("options", "kind"), OPTIMIZERS)
@pytest.mark.parametrize("keep", [False, True])
def test_optimizers_over_two_rounds(options, kind, keep, trainer):
    data, name = make_data(), kind.__name__.lower()
    with make_engine(
        MODULES["factored"], data, optimizer=name, keep_optimizer=keep, trainer=trainer, **options
    ) as engine:
        first = jobs_for(engine, lr=0.01)
        second = [
            job._replace(round=2, model=trained.model, optimizer_state=trained.optimizer_state)
            for job, trained in zip(first, engine.run(first), strict=True)
        ]
        for one, two, trained in zip(first, second, engine.run(second), strict=True):
            module = engine.module(engine.initial)
            new = functools.partial(kind, list(module.parameters()), lr=0.01, **options)
            train_plainly(module, data, one, optimizer := new())
            train_plainly(module, data, two, optimizer if keep else new())
            assert_same_module(engine.module(trained.model), module)
            assert (trained.optimizer_state is not None) == keep


@both_trainers
@pytest.mark.parametrize("corrected", [False, True])
@pytest.mark.parametrize(
    "rule",
    [LocalRule(0.5), LocalRule(sharpness=Sharpness(0.1)), LocalRule(0.1, None, Sharpness(0.5, True, 0.2))],
)
def test_local_rules_with_batch_norm(rule, corrected, trainer):
    data = make_data()
    with make_engine(lambda: mlp(nn.BatchNorm1d(12), nn.Tanh()), data, trainer=trainer) as engine:
        corrections = np.random.default_rng(0).normal(0, 0.1, (len(SHARDS), engine.parameters)).astype("f4")
        rules = [dataclasses.replace(rule, correction=c if corrected else None) for c in corrections]
        check(engine, data, [job._replace(rule=rules[job.node]) for job in jobs_for(engine)])


@settings(derandomize=True, max_examples=15, deadline=None)
@given(
    st.lists(
        st.tuples(
            st.integers(0, 30), st.sampled_from([0.01, 0.1]), st.integers(1, 3), st.sampled_from([1, 4, 99])
        ),
        min_size=2,
        max_size=12,
    ).filter(lambda nodes: nodes[0][0])
)
def test_any_shards_and_settings_per_node(nodes):
    data = make_data(shards=[rows for rows, *_ in nodes])
    with make_engine(lambda: mlp(nn.Tanh()), data, batch_size=4) as engine:
        check(engine, data, [Train(i, 1, engine.initial, *node[1:]) for i, node in enumerate(nodes)])


@both_trainers
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_follows_float32(dtype, trainer):
    data = make_data()
    with make_engine(lambda: mlp(nn.LayerNorm(12), nn.Tanh()).to(dtype), data, trainer=trainer) as engine:
        assert engine.trainer == "batched" or trainer == "reference"
        job = jobs_for(engine)[0]
        trained, exact = engine.run(jobs_for(engine))[0], engine.module(engine.initial).float()
        train_plainly(exact, data, job, torch.optim.SGD(exact.parameters(), lr=job.lr))
        found = engine.module(trained.model)
        assert (trained.model.dtype, found[0].weight.dtype) == (np.float32, dtype)
        assert_same_module(found.float(), exact, torch.finfo(dtype).eps)


LOSSES = {
    "smoothed": functools.partial(F.cross_entropy, label_smoothing=0.1),
    "weighted": nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0, 3.0])),
    "summed": functools.partial(F.cross_entropy, reduction="sum", ignore_index=1),
    "worst_row": lambda output, y: F.cross_entropy(output, y, reduction="none").max(),
    "across_rows": lambda output, y: F.cross_entropy(output, y) + output.std(0).sum() / 10,
}


@pytest.mark.parametrize("name", LOSSES)
def test_user_losses(name):
    data = make_data()
    with make_engine(mlp, data, loss=LOSSES[name]) as engine:
        check(engine, data, jobs_for(engine), loss=LOSSES[name])


@both_trainers
@pytest.mark.parametrize(
    "loss",
    [
        None,
        nn.MSELoss(),
        lambda o, y: ((o - y) ** 2).mean(),
        lambda o, y: ((o[:, 0] - y) ** 2).mean(),
        lambda o, y: F.mse_loss(o.squeeze(), y),
    ],
)
def test_regression_never_broadcasts(loss, trainer):
    data = make_data(outputs=1, task="regression")
    with make_engine(lambda: mlp(nn.Tanh(), outputs=1), data, loss=loss, trainer=trainer) as engine:
        check(engine, data, jobs_for(engine), loss=lambda output, y: F.mse_loss(output[:, 0], y))


@pytest.mark.parametrize("last", [nn.Identity(), nn.Sigmoid()])
def test_one_output_for_two_classes(last):
    data = make_data(outputs=2)
    loss = F.binary_cross_entropy if isinstance(last, nn.Sigmoid) else F.binary_cross_entropy_with_logits
    with make_engine(lambda: mlp(outputs=1).append(last), data) as engine:
        check(engine, data, jobs_for(engine), loss=lambda output, y: loss(output[:, 0], y.float()))


def test_labels_of_minus_100_are_ignored_as_torch_ignores_them():
    data = make_data(shards=[24] * 3)
    data.train.rows.y[::9] = -100
    with make_engine(mlp, data) as engine:
        check(engine, data, jobs_for(engine, 3))


def test_tokens():
    data = make_data((5,), tokens=True)
    with make_engine(
        lambda: nn.Sequential(nn.Embedding(10, 4), nn.Flatten(), nn.Linear(20, 3)), data
    ) as engine:
        check(engine, data, jobs_for(engine))


def test_dropout_draws_the_plain_loops_masks():
    def models(trainer):
        with make_engine(lambda: mlp(nn.Dropout(0.3), nn.Tanh()), trainer=trainer) as engine:
            assert engine.trainer == "batched" or trainer == "reference"
            return np.stack([trained.model for trained in engine.run(jobs_for(engine))])

    np.testing.assert_allclose(models("auto"), models("reference"), atol=1e-5)


def test_dropout_has_its_rate_and_differs_by_node_round_and_step():
    def model():
        return Net(
            lambda m, x: F.dropout(m.w.expand(len(x), -1), 0.25, m.training),
            w=nn.Parameter(torch.zeros(4000)),
        )

    data = make_data(shards=[2] * 4)
    with make_engine(model, data, loss=lambda output, _: -0.75 * output.sum(), batch_size=1) as engine:
        assert engine.trainer == "batched"
        jobs = [Train(node, round, engine.initial, 1.0, 1, 1) for node in range(4) for round in (1, 2)]
        times_kept = np.stack([trained.model for trained in engine.run(jobs)]).round().astype(int)
    np.testing.assert_allclose(
        np.bincount(times_kept.ravel()) / times_kept.size, [1 / 16, 6 / 16, 9 / 16], atol=0.01
    )
    assert np.abs(np.corrcoef(times_kept) - np.eye(8)).max() < 0.06


@both_trainers
@pytest.mark.parametrize("tracked", [True, False])
def test_batch_norm_on_a_node_with_one_row(tracked, trainer):
    data = make_data(shards=[1, 1, 1, 24])
    with make_engine(
        lambda: mlp(nn.BatchNorm1d(12, track_running_stats=tracked)), data, trainer=trainer
    ) as engine:
        for trained in engine.run(jobs_for(engine, 4)):
            assert trained.finite and not np.array_equal(trained.model, engine.initial)


def test_integer_buffers_survive_averaging():
    def model():
        net = mlp(nn.BatchNorm1d(12))
        net[1].num_batches_tracked += 2**40 + 1
        return net

    with make_engine(model) as engine:
        trained = engine.run(jobs_for(engine, 3))
        (mean,) = engine.run([Mix([t.model for t in trained], [0.25, 0.375, 0.375])])
        assert [t.steps for t in trained] == [10, 6, 6]
        assert engine.module(mean)[1].num_batches_tracked.item() == 2**40 + 8


def test_divergence_is_reported_for_that_node_alone():
    with make_engine(mlp) as engine:
        jobs = jobs_for(engine, 3)
        jobs[1] = jobs[1]._replace(model=engine.initial * 1e30)
        assert [trained.finite for trained in engine.run(jobs)] == [True, False, True]


def test_lazy_rows_with_augmentation_are_seeded():
    plain = make_data()

    class Augmented:
        def __len__(self):
            return len(plain.train.rows)

        def take(self, index):
            x, y = plain.train.rows.take(index)
            return {"x": x + torch.randn_like(x) + random.random() + np.random.rand()}, y  # noqa: NPY002

    data = dataclasses.replace(plain, train=Split(Augmented(), [plain.train.shards[0]] * 2))

    def models(workers):
        with make_engine(
            lambda: Net(lambda m, x: m.net(x), net=mlp()), data, workers=workers, shuffle=False
        ) as engine:
            assert engine.trainer.startswith("plain loop, because the rows")
            return [t.model.tobytes() for t in engine.run(jobs_for(engine, 2) + jobs_for(engine, 2, round=2))]

    assert models(1) == models(2)
    assert len(set(models(1))) == 4


@settings(derandomize=True)
@given(st.integers(0, 200), st.integers(1, 40))
def test_an_epoch_visits_each_row_once(rows, batch_size):
    sizes = batch_sizes(rows, batch_size)
    assert sum(sizes) == rows and set(sizes[:-1]) <= {batch_size}
    assert 1 not in sizes or 1 in (rows, batch_size)
    assert sorted(row_order(0, 1, 2, 3, rows)) == list(range(rows))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["residual", "batch_norm", "lstm", "resnet"])
def test_cuda(name):
    data = make_data()
    with make_engine(MODULES[name], data, device="cuda", momentum=0.5) as engine:
        for job, trained in zip(jobs := jobs_for(engine), engine.run(jobs), strict=True):
            module = engine.module(job.model)
            train_plainly(module, data, job, torch.optim.SGD(module.parameters(), lr=job.lr, momentum=0.5))
            assert_same_module(engine.module(trained.model), module, 1e-2)

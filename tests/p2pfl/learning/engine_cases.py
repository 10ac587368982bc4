"""Small data, a range of modules, and local training written plainly on `torch.optim`."""

import copy

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from p2pfl.config.model import Model
from p2pfl.config.train import Train as Settings
from p2pfl.data.rows import FederatedData, Split, TensorRows
from p2pfl.learning.engine import Engine
from p2pfl.learning.jobs import LocalRule, Train
from p2pfl.streams import row_order

SEED = 7
BATCH = 8
# Full batches, tails that several nodes share, tails of one node alone, a lone last row, and no rows.
SHARDS = (40, 21, 21, 13, 17, 30, 3, 0)


def make_data(shape=(16,), outputs=3, task="classification", shards=SHARDS, tokens=False):
    generator = torch.Generator().manual_seed(0)

    def split(sizes):
        rows = sum(sizes)
        x = (
            torch.randint(10, (rows, *shape), generator=generator)
            if tokens
            else torch.randn(rows, *shape, generator=generator)
        )
        if task == "regression":
            y = torch.randn(rows, outputs, generator=generator).squeeze(1)
        else:
            y = torch.randint(outputs, (rows,), generator=generator)
        return Split(
            TensorRows(x, y), np.split(np.random.default_rng(0).permutation(rows), np.cumsum(sizes)[:-1])
        )

    return FederatedData(split(shards), split([300, *[5] * (len(shards) - 2), 0]), None, task, outputs, None)


def make_engine(model, data=None, seed=SEED, **settings):
    settings = Settings(**{"workers": 1, "batch_size": BATCH} | settings)
    return Engine(Model(name=model), settings, data or make_data(), seed)


def jobs_for(engine, nodes=len(SHARDS), round=1, lr=0.05, epochs=2, rule=LocalRule()):  # noqa: B008
    return [Train(node, round, engine.initial, lr, epochs, BATCH, rule) for node in range(nodes)]


def train_plainly(module, data, job, optimizer, loss=F.cross_entropy):
    """Changes `module`, and gives the mean loss and the number of steps."""
    module.train()
    weights = [w for w in module.parameters() if w.requires_grad]
    start, shard, rule = [w.detach().clone() for w in weights], data.train.shards[job.node], job.rule
    total, steps = 0.0, 0
    for epoch in range(job.epochs if len(shard) else 0):
        order = torch.from_numpy(shard[row_order(SEED, job.node, job.round, epoch, len(shard))])
        batches = list(order.split(job.batch_size))
        if len(batches) > 1 and len(batches[-1]) == 1 < job.batch_size:
            batches[-2:] = [torch.cat(batches[-2:])]
        for rows in batches:
            x, y = data.train.rows.x[rows], data.train.rows.y[rows]
            x = x.to(weights[0].dtype) if x.is_floating_point() else x
            optimizer.zero_grad()
            value = loss(module(x), y)
            value.backward()
            if rule.sharpness:
                _take_gradient_uphill(module, weights, rule.sharpness, lambda m, x=x, y=y: loss(m(x), y))
            at = 0
            for w, w0 in zip(weights, start, strict=True):
                if rule.proximal:
                    w.grad += rule.proximal * (w.detach() - w0)
                if rule.correction is not None:
                    w.grad += torch.tensor(rule.correction[at : at + w.numel()]).view_as(w)
                at += w.numel()
            optimizer.step()
            total, steps = total + value.item() * len(rows), steps + 1
    return total / max(len(shard) * job.epochs, 1), steps


def _take_gradient_uphill(module, weights, sharpness, loss_of):
    scales = [w.detach().abs() + sharpness.eta if sharpness.adaptive else 1 for w in weights]
    norm = torch.cat([(t * w.grad).flatten() for t, w in zip(scales, weights, strict=True)]).norm()
    twin = copy.deepcopy(module)
    moved = [w for w in twin.parameters() if w.requires_grad]
    for w, t, twin_w in zip(weights, scales, moved, strict=True):
        twin_w.data += sharpness.rho * t * t * w.grad / norm
    for w, gradient in zip(weights, torch.autograd.grad(loss_of(twin), moved), strict=True):
        w.grad = gradient


def assert_same_module(found, expected, tolerance=2e-5):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=tolerance, rtol=tolerance)


class Net(nn.Module):
    """Layers by name, and a function of the module and its input."""

    def __init__(self, forward, **layers):
        super().__init__()
        self.function = forward
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.function(self, x)


def mlp(*middle, outputs=3):
    return nn.Sequential(nn.Linear(16, 12), *middle, nn.Linear(12, outputs))


def residual():
    block = nn.Sequential(nn.LayerNorm(12), nn.Linear(12, 12), nn.GELU())
    return Net(
        lambda m, x: m.out((h := m.into(x)) + m.block(h)),
        into=nn.Linear(16, 12),
        block=block,
        out=nn.Linear(12, 3),
    )


def tied():
    net = mlp(nn.Tanh(), nn.Linear(12, 12), nn.SiLU(), nn.Linear(12, 12))
    net[4].weight = net[2].weight
    return net


def frozen():
    net = mlp(nn.BatchNorm1d(12), nn.ReLU())
    net[0].requires_grad_(False)
    return net


def factored():
    """Each weight's gradient reads the other weight, so neither may move before both are known."""
    a, b = nn.Parameter(torch.randn(16, 4) / 4), nn.Parameter(torch.randn(4, 3))
    return Net(lambda m, x: x @ (m.a @ m.b), a=a, b=b, unused=nn.Linear(2, 2))


def recurrent(kind):
    return lambda: Net(
        lambda m, x: m.out(m.rnn(x.view(-1, 4, 4))[0][:, -1]),
        rnn=kind(4, 6, batch_first=True),
        out=nn.Linear(6, 3),
    )


def transformer():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
    net = Net(lambda m, x: m.out(m.layer(x.view(-1, 4, 4), m.mask).mean(1)), layer=layer, out=nn.Linear(4, 3))
    net.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(4))
    return net


def resnet():
    def forward(m, x):
        h = m.into(x.view(-1, 1, 4, 4))
        out = m.block(h)
        out += h
        return m.out(F.max_pool2d(out.relu_(), 2).view(len(x), -1))

    block = nn.Sequential(
        nn.Conv2d(4, 4, 3, padding=1, bias=False),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.Conv2d(4, 4, 1),
    )
    return Net(forward, into=nn.Conv2d(1, 4, 3, padding=1), block=block, out=nn.Linear(16, 3))


def reassigned_buffer():
    def forward(m, x):
        m.level = 0.9 * m.level + 0.1 * x.mean(0)
        return m.out(x - m.level)

    net = Net(forward, out=nn.Linear(16, 3))
    net.register_buffer("level", torch.zeros(16))
    return net


MODULES = {
    "mlp": lambda: mlp(nn.ReLU()),
    "wide": lambda: nn.Sequential(
        nn.Linear(16, 201), nn.Tanh(), nn.Linear(201, 131), nn.ELU(), nn.Linear(131, 3)
    ),
    "double": lambda: mlp(nn.Sigmoid()).double(),
    "residual": residual,
    "batch_norm": lambda: mlp(nn.BatchNorm1d(12), nn.LeakyReLU()),
    "group_norm": lambda: mlp(nn.GroupNorm(3, 12), nn.Softplus()),
    "tied": tied,
    "frozen": frozen,
    "factored": factored,
    "lstm": recurrent(nn.LSTM),
    "gru": recurrent(nn.GRU),
    "transformer": transformer,
    "resnet": resnet,
    "cnn": "cnn",
    "reassigned_buffer": reassigned_buffer,
    "by_batch_size": lambda: Net(lambda m, x: m.net(x * 2 if len(x) < BATCH else x) / len(x), net=mlp()),
}

import weakref

import numpy as np
import pytest
import torch

from p2pfl.learning.heap import joined
from p2pfl.learning.jobs import Evaluate
from tests.p2pfl.learning.engine_cases import jobs_for, make_data, make_engine, mlp


@pytest.mark.parametrize("seed", range(20))
def test_pieces_of_any_lengths_join_as_torch_joins_them(seed):
    rng, generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
    lengths = rng.choice([0, 1, 2, 7, 100], rng.integers(1, 30)).tolist()
    scores = [torch.randn(3, rows, generator=generator).bfloat16().T for rows in lengths]
    labels = [torch.randint(9, (rows,), generator=generator) for rows in lengths]
    penalties = torch.randn(len(lengths), generator=generator)
    output, truth = joined(
        ({"scores": scores[i], "more": [penalties[i], None, i]}, labels[i]) for i in range(len(lengths))
    )
    expected = {"scores": torch.cat(scores), "more": [penalties.mean(), None, 0]}, torch.cat(labels)
    torch.testing.assert_close((output, truth), expected, rtol=0, atol=0)


def test_a_narrower_piece_is_not_broadcast():
    with pytest.raises(ValueError, match=r"shape \[3\], and others \[1\]"):
        joined(iter([torch.ones(2, 3), torch.ones(2, 1)]))


@pytest.mark.parametrize("trains", [False, True])
def test_what_earlier_batches_gave_is_let_go(trains):
    storages, held = [], []

    def note(tensor):
        held.append(sum(storage() is not None for storage in storages))
        storages.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    def model():
        module = mlp()
        module.register_forward_hook(lambda _, __, output: output if trains else note(output))
        return module

    def loss(output, labels):
        value = torch.nn.functional.cross_entropy(output, labels)
        return note(value) if trains else value

    with make_engine(model, make_data(shards=[6000, 1]), trainer="reference", loss=loss) as engine:
        storages.clear()
        held.clear()
        list(engine.run(jobs_for(engine, 1, epochs=1) if trains else [Evaluate(engine.initial, "train")]))
    assert len(held) > 20
    assert max(held) <= 2

"""Sparse rows are lazy: only the rows that are sent move."""

import numpy as np
import pytest

from gradwire.protocol.errors import Invalid
from gradwire.protocol.layout import Rows
from tests.optim.engine import Run, assert_close, each, random_tensors, rule
from tests.optim.settings import RULE_SETTINGS

SHAPES = {"before": (3,), "table": (20, 35), "after": (4, 2)}


def start(settings, dtype="float64", **options):
    return Run(settings, dtype, random_tensors(np.random.default_rng(0), dtype, SHAPES), **options)


def random_rows(rng, dtype="float64"):
    indices = np.sort(rng.choice(20, rng.integers(0, 6), replace=False))
    return Rows(indices, rng.standard_normal((len(indices), 35)).astype(dtype))


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-12)])
@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        ("adam", "SparseAdam", {"betas": (0.8, 0.95), "eps": 0.05, "maximize": True}),
        ("adagrad", "Adagrad", {"lr_decay": 0.02, "initial_accumulator_value": 0.5, "eps": 0.1}),
        ("sgd", "SGD", {}),
    ],
)
def test_rows_match_torch(name, kind, options, dtype, tolerance):
    import torch

    run, rng = start({"name": name, "lr": 0.1, **options}, dtype), np.random.default_rng(1)
    table = torch.tensor(run.params["table"])
    optimizer = getattr(torch.optim, kind)([table], lr=0.1, **options)
    for _ in range(200):
        rows = random_rows(rng, dtype)
        run.step({"before": np.ones(3), "table": rows, "after": np.ones((4, 2))})
        with torch.sparse.check_sparse_tensor_invariants():
            table.grad = torch.sparse_coo_tensor(rows.indices[None], rows.values, table.shape)
            optimizer.step()
    assert_close({"table": run.params["table"]}, {"table": table.numpy()}, tolerance)


@pytest.mark.parametrize("settings", each(s for s in RULE_SETTINGS if rule(s).elementwise))
def test_rows_move_as_a_tensor_of_their_own_would_and_others_stay(settings):
    settings = settings | {"eps": 0} if settings["name"] in ("adam", "adamw") else settings
    run, rng, chosen = start(settings), np.random.default_rng(1), [2, 3, 19]
    alone = Run(settings, params={"table": run.params["table"][chosen]})
    before = {key: array.copy() for key, array in run.optimizer.named_arrays().items()}
    expected = run.params["table"]
    for _ in range(5):
        values = rng.standard_normal((3, 35))
        assert_close(run.step({"table": Rows(chosen, values)}), alone.step({"table": values}), 0)
    expected[chosen] = alone.params["table"]
    assert np.array_equal(run.params["table"], expected)
    for key, array in alone.optimizer.named_arrays().items():
        before[key][chosen if array.ndim else ...] = array
    assert_close(run.optimizer.named_arrays(), before, 0)


@pytest.mark.parametrize("settings", each(s for s in RULE_SETTINGS if not rule(s).elementwise))
def test_a_rule_on_whole_tensors_refuses_rows(settings):
    with pytest.raises(Invalid, match="send 'table' whole"):
        start(settings).plan({"table": Rows([1], np.ones((1, 35)))})


def test_the_ema_is_exact_although_it_touches_only_what_moves():
    run, rng = start({"name": "adam", "lr": 0.1}, ema=0.9), np.random.default_rng(1)
    decay, average = 0.9, run.optimizer.params.copy()
    for step in range(120):
        if step == 60:
            run.reconfigure(run.rules[0], ema=(decay := 0.5))
        grads = {"table": random_rows(rng) if step % 9 else rng.standard_normal((20, 35))}
        grads |= {"before": Rows([step % 3], [1.0])} if step % 2 else {}
        grads |= {"after": np.ones((4, 2))} if step % 7 == 0 else {}
        stored = run.optimizer.named_arrays()["ema/table"].copy()
        run.step(grads)
        if isinstance(grads["table"], Rows):
            changed = (run.optimizer.named_arrays()["ema/table"] != stored).any(axis=1)
            assert set(np.flatnonzero(changed)) <= set(grads["table"].indices)
        average = decay * average + (1 - decay) * run.optimizer.params
        assert_close(run.eval_params, run.layout.split(average), 1e-13)

"""Accumulation, groups, the moving average, and a new rate under each schedule."""

import numpy as np
import pytest

from tests.optim.engine import assert_close, gradients, random_tensors
from tests.optim.settings import SCHEDULE_SETTINGS

_rng = np.random.default_rng(0)
X, Y = _rng.standard_normal((12, 3)), _rng.standard_normal(12)
EXAMPLES = np.arange(12)


def mean_gradient(w, rows):
    return X[rows].T @ (X[rows] @ w - Y[rows]) / len(rows)


def start():
    return random_tensors(np.random.default_rng(0), "float64")


@pytest.mark.parametrize("reduce", ["mean", "sum"])
@pytest.mark.parametrize(
    ("sizes", "accumulate"),
    [
        pytest.param([1] * 12, 1, id="single-example"),
        pytest.param([1] * 12, 4, id="mini-batch"),
        pytest.param([1, 5, 4, 2], 2, id="uneven-mini-batch"),
        pytest.param([1, 5, 4, 2], 4, id="full-batch"),
    ],
)
def test_accumulating_weighted_gradients_is_descent_on_their_examples(
    create, sizes, accumulate, reduce
):
    w, expected = np.zeros(3), np.zeros(3)
    optimizer, schedule = {"name": "sgd", "lr": 0.05}, {"name": "power", "steps": 1}
    session = create(
        w, optimizer=optimizer, schedule=schedule, accumulate=accumulate, reduce=reduce
    )
    pieces = np.split(EXAMPLES, np.cumsum(sizes[:-1])) * 3
    for update, first in enumerate(range(0, len(pieces), accumulate)):
        for rows in (window := pieces[first : first + accumulate]):
            assert w == pytest.approx(expected, abs=1e-12)
            session.update(w, mean_gradient(w, rows), weight=len(rows))
        batch = np.concatenate(window)
        scale = len(batch) if reduce == "sum" else 1
        expected -= 0.05 / (1 + update) * scale * mean_gradient(expected, batch)
    assert w == pytest.approx(expected, abs=1e-12)


@pytest.mark.slow
def test_a_group_naming_another_optimizer_moves_as_it_would_alone(create):
    shared = {"schedule": {"name": "exponential", "steps": 5}}
    own = {
        "tall": {"name": "muon", "lr": 0.02},
        "wide": {"name": "adafactor"},
        "vector": {"name": "lion", "weight_decay": 0.5},
    }
    optimizer = {"name": "adamw", "lr": 0.1, "weight_decay": 0.3, "betas": [0.5, 0.6]}
    groups = [{"match": [name], **options} for name, options in own.items()]
    mixed = create(start(), optimizer=optimizer, groups=groups, **shared)
    alone = {
        name: create(start(), optimizer=own.get(name, optimizer), **shared) for name in start()
    }
    for grads in gradients(10, "float64"):
        expected = {name: session.step(grads)[name] for name, session in alone.items()}
        assert_close(mixed.step(grads), expected, 1e-15)


def test_an_averaged_buffer_is_outside_rule_clip_decay_and_schedule(create):
    params = {"w": np.ones(1), "running_mean": np.ones(1)}
    session = create(
        params,
        optimizer={"name": "sgd", "lr": 1, "weight_decay": 0.25},
        schedule={"name": "constant", "warmup_steps": 2},
        clip={"value": 4, "norm": 2},
        groups=[{"match": ["running_*"], "average": True}],
    )
    deltas = session.step({"w": [8.0], "running_mean": [16.0]})
    assert deltas == {"w": pytest.approx(-0.5 * (2 + 0.25)), "running_mean": -16}


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_eval_view_of_ema_averages_the_parameters_after_each_update(create, accumulate):
    params, average = start(), start()
    session = create(params, optimizer={"name": "adam", "lr": 0.1}, ema=0.8, accumulate=accumulate)
    for step, grads in enumerate(gradients(20, "float64"), 1):
        session.update(params, grads)
        if step % accumulate == 0:
            average = {name: 0.8 * average[name] + 0.2 * params[name] for name in params}
        assert_close(session.params(view="eval"), average, 1e-13)
    assert_close(session.params(), params, 0)


def rates(session, count):
    w = session.params()
    return [session.update(w, w, loss=1.0).lr for _ in range(count)]


@pytest.mark.parametrize("schedule", SCHEDULE_SETTINGS, ids=lambda schedule: schedule["name"])
def test_a_new_lr_does_what_the_reference_says(create, schedule):
    """Cuts are forgotten and k goes on, so the rates are those of a run that began at that lr."""
    watches_loss = schedule["name"] in ("plateau", "hunt")
    schedule = schedule | {"warmup_steps": 0}
    changed, fresh = (
        create(np.ones(2), optimizer={"name": "sgd", "lr": lr}, schedule=schedule)
        for lr in (0.1, 0.4)
    )
    rates(changed, 7)
    assert changed.info()["lr"] < 0.1 or not watches_loss
    changed.patch(optimizer={"lr": 0.4})
    expected = rates(fresh, 8) if watches_loss else rates(fresh, 15)[7:]
    assert rates(changed, 8) == expected

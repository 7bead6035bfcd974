"""DiLoCo with workers that do not wait for one another."""

import numpy as np
import pytest
import torch

from gradwire import Invalid, LocalRounds
from tests.client.models import bits

pytestmark = pytest.mark.slow
ASYNC = {"mode": "async"}
NESTEROV = {"name": "sgd", "lr": 0.7, "momentum": 0.9, "nesterov": True}


def team_of(client, id, models, workers=ASYNC, **settings):
    return [
        LocalRounds(client, model, "diloco", id=id, worker=rank, workers=workers, **settings)
        for rank, model in enumerate(models)
    ]


def period(rounds):
    return rounds.session.info()["optimizer"]["period"]


@pytest.mark.parametrize("count", [1, 3])
def test_a_period_of_equal_gradients_adds_up_to_torchs_nesterov_step(client, count):
    rng, params = np.random.default_rng(0), np.zeros(5)
    session = client.create(params, optimizer={"name": "delayed_nesterov", "period": count})
    theirs = torch.zeros(5, dtype=torch.float64)
    optimizer = torch.optim.SGD([theirs], lr=0.7, momentum=0.9, nesterov=True)
    for gradient in rng.normal(size=(6, 5)):
        for _ in range(count):
            session.update(params, gradient)
        theirs.grad = torch.from_numpy(gradient)
        optimizer.step()
        np.testing.assert_allclose(params, theirs, rtol=1e-12)


def regression_loss(client, id, optimizer):
    """The relative squared error after four workers have taken turns at 30 rounds of 5 steps."""
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(4, 64, 10)) * np.logspace(-1, 0, 10)
    targets = inputs @ rng.normal(size=10)
    models = [np.zeros(10) for _ in inputs]
    team = team_of(client, id, models, optimizer=optimizer)
    for _ in range(30):
        for rounds, w, x, y in zip(team, models, inputs, targets, strict=True):
            for _ in range(5):
                w -= 0.2 * x.T @ (x @ w - y) / len(y)
            rounds.sync()
    return np.mean((inputs @ team[0].session.params()["w"] - targets) ** 2) / np.mean(targets**2)


def test_async_diloco_trains_where_plain_nesterov_diverges(client, id):
    delayed, plain = regression_loss(client, id, None), regression_loss(client, id[1:], NESTEROV)
    assert delayed < 0.02
    assert plain > 1


def test_the_period_follows_async_workers_as_they_come_and_go(client, id):
    team = team_of(client, id, [np.zeros(1) for _ in range(3)])
    team[0].sync()
    assert period(team[0]) == 3  # The others have started, though they have sent nothing.
    team[1].sync(), team[2].sync(), team[2].close(), team[0].sync()
    assert period(team[0]) == 2
    late = LocalRounds(client, np.zeros(1), "diloco", id=id, worker="late", workers=ASYNC)
    late.sync()
    assert period(late) == 3


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"workers": {"mode": "ssp", "count": 5, "max_lead": 2}}, 5),
        ({"workers": {"mode": "ssp", "count": 6, "max_lead": 2}, "accumulate": 2}, 3),
        ({"optimizer": {"period": 7, "momentum_share": 0.1}}, 7),
    ],
)
def test_a_known_period_stays(client, id, settings, expected):
    (rounds,) = team_of(client, id, [np.zeros(1)], **settings)
    rounds.sync()
    assert period(rounds) == expected


@pytest.mark.parametrize("options", [{}, {"period": 4}])
def test_a_momentum_share_needs_a_period_that_allows_it(client, id, options):
    with pytest.raises(Invalid, match="1 / period"):
        team_of(client, id, [np.zeros(1)], optimizer={"momentum_share": 0.3, **options})


def test_an_async_session_of_the_first_release_goes_on_with_its_bits(client, id, caplog):
    made = {"optimizer": NESTEROV, "groups": [], "workers": ASYNC, "worker": 0}
    client.create({"w": np.zeros(1)}, id=id, **made)
    twin = client.create(expected := {"w": np.zeros(1)}, **made)
    (rounds,) = team_of(client, id, [model := {"w": np.zeros(1)}])
    for _ in range(3):
        start = model["w"].copy()
        model["w"] += 1
        twin.update(expected, {"w": start - model["w"]})
        rounds.sync()
    assert bits(model) == bits(expected)
    assert "plain Nesterov" in caplog.text

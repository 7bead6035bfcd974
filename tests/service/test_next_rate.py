"""`next_lr`, a dry run, and what a description says of the rate."""

import pytest
from pytest import approx

from tests.service.calls import SGD, ok, refused

ONE = {"w": [1]}
SCHEDULES = [
    "constant",
    {"name": "constant", "warmup_steps": 100},
    {"name": "exponential", "steps": 1},
    {"name": "cosine", "total_steps": 4, "min_lr": 1e-5},
    {"name": "one_cycle", "total_steps": 100},
    {"name": "plateau", "patience": 0, "every": 1},
]


def trained(create, schedule):
    session = create({"w": [0]}, optimizer=SGD, schedule=schedule)
    for _ in range(3):
        session.step(ONE, loss=1)
    return session


@pytest.mark.parametrize("wanted", [1e-4, 0])
@pytest.mark.parametrize("schedule", SCHEDULES, ids=str)
def test_the_next_step_uses_it(create, schedule, wanted):
    session, changes = trained(create, schedule), {"next_lr": wanted}
    wanted = approx(wanted, rel=1e-12, abs=0)
    with session.unchanged():
        foreseen = ok(session.request("PATCH", "?dry_run=true", json=changes)).json()
    fork, shown = session.fork(**changes), session.patch(**changes)
    assert (foreseen["lr"], foreseen["optimizer"]) == (wanted, shown["optimizer"])
    assert session.step(ONE, loss=1)["lr"] == fork.step(ONE, loss=1)["lr"] == wanted
    fork.request("DELETE")


@pytest.mark.parametrize("schedule", SCHEDULES, ids=str)
def test_the_rate_that_it_has_already_changes_nothing(create, schedule):
    session = trained(create, schedule)
    before = session.show()
    after = session.patch(next_lr=before["lr"])
    assert (after["lr"], after["optimizer"]) == (before["lr"], before["optimizer"])


@pytest.mark.parametrize(
    "schedule",
    [
        {"name": "cosine", "total_steps": 3},
        {"name": "linear", "total_steps": 2, "min_lr": 0.01},
        {"name": "piecewise", "boundaries": [9], "values": [0.1, 0.01]},
    ],
    ids=str,
)
def test_a_schedule_that_cannot_give_it_must_change_too(create, schedule):
    session = trained(create, schedule)
    with session.unchanged():
        for method, route in [("PATCH", ""), ("PATCH", "?dry_run=true"), ("POST", "/fork")]:
            refused(session.request(method, route, json={"next_lr": 0.05}), 422, schedule["name"])
    shown = session.patch(next_lr=0.05, schedule="constant", optimizer="adam")
    assert (shown["lr"], shown["optimizer"]["name"]) == (0.05, "adam")


@pytest.mark.parametrize(
    "changes",
    [{"next_lr": each} for each in (-1, "fast", "NaN", True)]
    + [{"next_lr": 1, "optimizer": {"lr": 1}}, {"next_lr": 0.5, "optimizer": "lbfgs"}]
    + [{"next_lr": 0.5, "groups": [{"match": ["w"], "lr": 0.3}]}],
    ids=str,
)
def test_a_bad_one_is_refused(create, changes):
    refused(create({"w": [0]}).request("PATCH", json=changes), 422, "next_lr")


def test_a_description_shows_the_callers_own_rate(create):
    session = create({"w": [0]}, optimizer=SGD)
    session.step(ONE, lr=0.5)
    assert (session.show()["lr"], session.show()["caller_lr"]) == (0.1, 0.5)
    session.step(ONE)
    assert session.show()["caller_lr"] is None


def test_a_solver_takes_no_rate(create):
    assert not create({"w": [0]}, optimizer="lbfgs").created["takes_lr"]
    newton = create({"w": [0]}, optimizer="newton")
    assert newton.created["takes_lr"]
    newton.step(ONE, hessian=[[1]], loss=1)
    assert not newton.show()["takes_lr"]

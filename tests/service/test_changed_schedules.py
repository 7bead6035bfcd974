"""What a schedule keeps, and which rate it starts from, when settings change."""

import pytest
from pytest import approx

from tests.service.calls import ok

UNIT = {"name": "sgd", "lr": 1}


def step(session, loss):
    return session.step({"w": [0]}, loss=loss)


@pytest.mark.parametrize("patched", [False, True])
def test_piecewise_scales_a_groups_rate_from_its_first_value(create, patched):
    schedule = {"name": "piecewise", "boundaries": [1], "values": [0.1, 0.01]}
    groups = [{"match": "b", "lr": 0.05}]
    session = create(
        {"w": [1], "b": [1]}, optimizer="sgd", schedule=None if patched else schedule, groups=groups
    )
    session.patch(schedule=schedule)
    deltas = [session.deltas({"w": [1], "b": [1]}) for _ in range(2)]
    assert [d[name].item() for d in deltas for name in "wb"] == approx([-0.1, -0.05, -0.01, -0.005])


def test_plateau_keeps_its_cuts_but_not_its_best_when_the_mode_changes(create):
    session = create({"w": [1]}, optimizer=UNIT, schedule={"name": "plateau", "patience": 0})
    assert [session.metric(value)["lr"] for value in (5, 6)] == [1, 0.1]
    assert session.patch(schedule={"mode": "max"})["schedule"]["patience"] == 0
    assert [session.metric(value)["lr"] for value in (0.5, 0.6, 0.4)] == approx([0.1, 0.1, 0.01])


def test_plateau_starts_a_new_window_when_its_length_changes(create):
    schedule = {"name": "plateau", "patience": 0, "every": 100}
    session = create({"w": [1]}, optimizer=UNIT, schedule=schedule)
    for _ in range(3):
        step(session, 10)
    session.patch(schedule={"every": 2})
    assert [step(session, loss)["lr"] for loss in range(9, 2, -1)] == [1] * 7


def test_a_hunt_with_a_new_rate_still_judges_by_the_loss_at_its_start(create):
    session = create({"w": [1]}, optimizer="sgd", schedule="hunt")
    step(session, 1)
    session.patch(optimizer={"lr": 1})
    assert step(session, 5)["restarted"]


def test_a_hunt_judges_by_its_first_loss_however_often_the_parameters_are_put(create):
    session = create({"w": [1]}, optimizer="sgd", schedule="hunt")
    for loss in (1, 3):
        assert step(session, loss)["applied"]
        ok(session.send_params({"w": [loss]}))
    assert step(session, 5)["restarted"]


@pytest.mark.parametrize(
    ("creation", "change", "lr"),
    [
        ({"optimizer": "sgd"}, {"schedule": "hunt"}, 10),
        ({"optimizer": UNIT}, {"schedule": "hunt"}, 1),
        ({"optimizer": "sgd"}, {"schedule": "hunt", "optimizer": {"lr": 0.001}}, 0.001),
        ({"optimizer": "sgd", "schedule": "hunt"}, {"schedule": None}, 0.001),
        ({"optimizer": UNIT, "schedule": "hunt"}, {"schedule": None}, 1),
    ],
)
def test_a_default_rate_follows_a_change_to_or_from_the_hunt(create, creation, change, lr):
    session = create({"w": [1]}, **creation)
    assert session.fork(**change).created["lr"] == session.patch(**change)["lr"] == lr

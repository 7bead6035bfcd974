"""A session with a solver, `bounds` or `stop`, through the client's own calls."""

import asyncio
import secrets

import numpy as np
import pytest
from scipy.optimize import Bounds, rosen, rosen_der

from gradwire import AsyncClient, Invalid, LocalRounds, NotFound

UPHILL = {"optimizer": {"name": "sgd", "lr": 3}, "stop": {"max_steps": 2}}


def test_update_and_step_take_the_same_path_to_the_minimum(client):
    x, y = np.array([-1.2, 1]), np.array([-1.2, 1])
    updating, stepping = (client.create(x, optimizer="lbfgs", stop={"gtol": 1e-8}) for _ in "xy")
    for _ in range(100):
        reply = updating.update(x, rosen_der(x), loss=rosen(x))
        y += stepping.step(rosen_der(y), loss=rosen(y))
        assert stepping.last == reply and x.tolist() == y.tolist()
        if reply.done:
            break
    assert reply.converged and "gtol" in reply.reason and x == pytest.approx([1, 1])
    assert updating.params(view="best").tolist() == x.tolist()
    again = updating.update(x, rosen_der(x), loss=rosen(x))
    assert (again.done, again.applied, x.tolist()) == (True, False, y.tolist())


def test_a_session_without_a_stop_is_never_done(client):
    reply = client.create(x := np.ones(2)).update(x, x, loss=1)
    assert (reply.done, reply.converged) == (False, False)


@pytest.mark.parametrize(("loss", "slope"), [(np.nan, 1), (np.inf, np.inf), (0, np.nan)])
def test_what_is_not_finite_means_too_far(client, loss, slope):
    session = client.create(x := np.zeros(1), optimizer="lbfgs")
    session.update(x, [-1], loss=1)
    too_far = x[0]
    assert not session.update(x, [slope], loss=loss).done and 0 < x[0] < too_far


def test_a_best_point_that_no_delta_leads_back_to(client):
    start = {"a": np.array([1e-20, 0.1]), "b": np.array(2.0), "empty": np.zeros((0, 2))}
    slopes = {name: np.ones_like(array) for name, array in start.items()}
    x, y = ({name: array.copy() for name, array in start.items()} for _ in "xy")
    updating, stepping = (client.create(start, **UPHILL) for _ in "xy")
    for loss in (1, 2):
        reply = updating.update(x, slopes, loss=loss)
        y = {name: y[name] + delta for name, delta in stepping.step(slopes, loss=loss).items()}
    assert (reply.done, reply.converged, reply.replaced) == (True, False, True)
    assert x["a"].tolist() == start["a"].tolist()
    assert stepping.last.done and [*y["a"], y["b"]] == pytest.approx([0, 0.1, 2], abs=1e-15)


@pytest.mark.parametrize(
    ("bounds", "lowest"),
    [
        ((0.1, np.inf), [0.1] * 3),
        ([np.float64(0.1), None], [0.1] * 3),
        ((np.array([0.1, 0.2, -np.inf]), 5), [0.1, 0.2, -2]),
        ([(0.1, 1), (0.2, None), (None, None)], [0.1, 0.2, -2]),
        (Bounds([0.1, 0.2, 0.3]), [0.1, 0.2, 0.3]),
        ({"w": np.array([[0.1, 0.2, 0.3], [1, 1, np.inf]])}, [0.1, 0.2, 0.3]),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_update_stops_at_bounds_in_any_form(client, bounds, lowest, dtype):
    rule = {"name": "sgd", "lr": 3}
    created = client.create(np.ones(3, dtype), optimizer=rule, bounds=bounds)
    patched = client.create(np.ones(3, dtype), optimizer=rule)
    forked = patched.fork(bounds=bounds)
    patched.patch(bounds=bounds)
    for session in (created, patched, forked):
        session.update(x := np.ones(3, dtype), np.ones(3))
        assert (x.astype(float) >= lowest).all() and x == pytest.approx(lowest, abs=1e-6)


def test_a_patch_merges_bounds_by_name_and_replaces_them_otherwise(client):
    session = client.create({"a": np.ones(1), "b": np.ones(2)}, bounds={"a": (0, 1)})
    assert session.patch(bounds={"b": (0, 2)})["bounds"] == {"a": [0, 1], "b": [0, 2]}
    assert session.fork(bounds=(0, 3)).info()["bounds"] == {"*": [0, 3]}
    assert session.patch(bounds=(0, 4))["bounds"] == {"*": [0, 4]}
    assert not session.patch(bounds=None).get("bounds")


def test_stop_takes_numpy_numbers_and_infinity(client):
    session = client.create(np.ones(1), stop={"gtol": np.float32(0.5), "max_steps": np.int64(3)})
    stop = session.patch(stop={"max_steps": np.inf})["stop"]
    assert stop == {"gtol": 0.5, "ftol": None, "max_steps": None}


def test_two_lists_of_two_are_not_guessed_at(client):
    with pytest.raises(Invalid, match="lows, highs"):
        client.create(np.zeros(2), bounds=[[0, 1], [0, 2]])


def test_a_start_outside_the_bounds_leaves_no_session(client):
    id = secrets.token_hex(8)
    with pytest.raises(Invalid, match=r"'k'\[1\] is -1"):
        client.create({"k": np.array([1.0, -1])}, id=id, bounds={"k": (0, None)})
    with pytest.raises(NotFound):
        client.session(id)
    waiting = client.create(shapes={"k": 2}, id=id, bounds=(0, None))
    with pytest.raises(Invalid, match="outside"):
        client.create({"k": np.array([1.0, -1])}, id=id, bounds=(0, None))
    assert not waiting.info()["has_params"]  # Another caller made it, so it stays.


def test_the_async_client_does_the_same(service):
    async def solve(x):
        async with AsyncClient(service.url) as client:
            session = await client.create(x, optimizer="lbfgs", bounds=(-np.inf, 0.5))
            while not (await session.update(x, rosen_der(x), loss=rosen(x))).done:
                assert x.max() <= 0.5
            return session.last, await session.params(view="best")

    reply, best = asyncio.run(solve(x := np.zeros(2)))
    assert reply.converged and best.tolist() == x.tolist() == pytest.approx([0.5, 0.25])


def test_local_rounds_keep_bounds_and_refuse_what_needs_a_loss(client):
    model = {"w": np.ones(2)}
    rounds = LocalRounds(client, model, bounds={"w": (0, np.inf)})
    model["w"] -= [3, 0.5]
    rounds.sync()
    assert model["w"].tolist() == [0, 0.5]
    for cause, settings in {"stop": {"stop": {"gtol": 1}}, "lbfgs": {"optimizer": "lbfgs"}}.items():
        with pytest.raises(Invalid, match=f"cannot be used with {cause}"):
            LocalRounds(client, model, **settings)

"""Series of calls whose every result is fixed. Each yields what it is told, call by call.

A script's session lives for a few seconds, so copies of its earlier requests keep arriving. Each
change is followed by another that it would undo if it were made again. The next play uses the
same `id`, which those copies must spare too. Only `spare_id` is new each time.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from gradwire import NotFound, Unauthorized
from gradwire.protocol import safetensors
from gradwire.transport.effects import blocking
from tests.faults.storm.model import SETTINGS, digest, first_params, gradient
from tests.faults.storm.names import TOKENS


def every_call(client, id, spare_id, settings):
    """One caller steps, changes, saves, forks and restores its session."""
    params = first_params()
    session = client.create(params, id=id, **SETTINGS, **settings)
    yield _step(session, params)
    for lr in (0.02, 0.005):
        yield session.patch(optimizer={"lr": lr})["lr"]
        yield _step(session, params)
    yield session.metric(0.5, "accuracy")
    checkpoint = session.checkpoint()
    yield digest(safetensors.load(checkpoint)[0])
    params["weights"] *= 0.5
    session.set_params(params)
    yield _step(session, params)
    fork, forked = session.fork(f"{spare_id}-fork", next_lr=0.03), _copy(params)
    yield _step(fork, forked)
    session.restore(checkpoint)
    session.load(params)
    yield _step(session, params)
    imported = client.restore(checkpoint, id=f"{spare_id}-import")
    yield _step(imported, imported.params())
    yield _step(fork, forked)
    yield _step(session, params)
    for each in (fork, imported, session):
        yield _state(each)
        yield _delete(client, each)


def solver(client, id, spare_id, settings):
    """L-BFGS in Rosenbrock's valley, with a bound in its way. It moves house in mid-search."""
    params = {"x": np.array([-0.2, 0.6, 0.1])}
    limits = {"bounds": {"x": (-1, 0.8)}, "stop": {"gtol": 1e-3, "max_steps": 60}}
    session = client.create(params, id=id, optimizer="lbfgs", **limits, **settings)
    while not (reply := session.update(params, **_rosenbrock(params["x"]))).done:
        yield reply.step, reply.applied, digest(params)
        if reply.step == 4:
            old, session = session, session.fork(f"{spare_id}-fork")
            yield _delete(client, old)
        if reply.step == 8:
            session.restore(session.checkpoint())
            session.load(params)
    assert reply.converged and params["x"].max() == 0.8, (reply, params)
    yield reply.reason, digest(params), digest(session.params("best")), _state(session)
    yield _delete(client, session)


def pair(client, id, spare_id, settings):
    """Two sync workers, of which one keeps leaving and coming back."""
    settings = {**SETTINGS, **settings, "workers": {"mode": "sync", "count": 2}}
    params = first_params(), first_params()
    team = [client.create(params[rank], id=id, worker=rank, **settings) for rank in (0, 1)]
    with ThreadPoolExecutor(2) as pool:
        for lr in (0.02, 0.005):
            yield list(pool.map(_step, team, params))
            team[1].leave()
            yield _step(team[0], params[0])
            yield team[0].patch(optimizer={"lr": lr})["lr"]
            team[1] = client.session(id, worker=1)
            team[1].load(params[1])
            yield list(pool.map(_step, team, params))
            yield [member["state"] for member in team[0].info()["roster"]["members"]]
    yield _state(team[0])
    yield _delete(client, team[0])


def coordinator(client, id, spare_id, settings):
    """Clients of a population send and go away, and each round is closed short of its count."""
    params, workers = first_params(), {"mode": "population", "count": 10}
    session = client.create(params, id=id, workers=workers, **SETTINGS, **settings)
    for step in range(3):
        for rank in (0, 1):
            sender = client.session(id, worker=f"{step}-{rank}")
            sender.load(params)
            yield sender.send(gradient(params, rank, step))
        yield session.close_round(step)
    yield _state(session)
    yield _delete(client, session)


def roll_call(client, id, spare_id, settings):
    """A worker's process starts, takes roles and is replaced by another."""
    workers = {"mode": "sync", "count": 2}
    session = client.create(first_params(), id=id, workers=workers, **settings)
    link, path = client.link.aimed_at(session.settings["created_at"]), f"/sessions/{id}/roll"
    call = blocking(link.call)
    for token in ("first", "second"):
        for action in ("start", "call", "follow", "withdraw", "join"):
            call("POST", path, {"worker": "0", "token": token, "action": action})
            yield action
            roll = call("GET", f"{path}?worker=0&token={token}")
            yield token, roll["is_current"], roll["role"]
    yield _delete(client, session)


def guests(client, id, spare_id, settings):
    """A worker's token is made, used and revoked, twice. A viewer's works throughout."""
    params = first_params()
    session = client.create(params, id=id, workers={"mode": "async"}, **SETTINGS, **settings)
    with client.under(session.create_token("viewer")["token"]) as viewer:
        for rank in (0, 1):
            token = session.create_token("worker", worker=rank)
            with client.under(token["token"]) as guest:
                own = guest.session(id, worker=rank)
                own.load(params)
                yield _step(own, params)
                yield [each["worker"] for each in session.tokens()]
                session.revoke_token(token["id"])
                yield _state(viewer.session(id))
                try:
                    yield _step(own, params)
                except Unauthorized:
                    yield "refused"
    yield [each["role"] for each in session.tokens()], _state(session)
    yield _delete(client, session)


def moving(client, id, spare_id, settings):
    """An admin hands a session to another name, and takes it back, twice."""
    params = first_params()
    session = client.create(params, id=id, **SETTINGS, **settings)
    body = {"id": spare_id, "created_at": session.settings["created_at"]}
    with client.under(TOKENS["other"]) as other:
        for giver, taker, name in [(client, other, "other"), (other, client, "storm")] * 2:
            yield _step(session, params)
            path = f"/sessions/{session.id}/reassign"
            yield blocking(giver.link.call)("POST", path, {"owner": name, **body})["step"]
            session = taker.session(spare_id)
    yield _step(session, params)
    yield _state(session)
    yield _delete(client, session)


def _step(session, params):
    grads = gradient(params, int(session.worker or 0), session.next_step)
    reply = session.update(params, grads, loss=session.next_step)
    return reply.step, reply.applied, reply.lr, digest(params)


def _state(session):
    info, fields = session.info(), ("step", "loss", "lr", "grad_norm", "metrics")
    history = [[point.get(field) for field in fields] for point in session.history()]
    return info["step"], info["updates"], digest(session.params()), history


def _delete(client, session):
    """Whether it is gone. A late copy of its creation may have made another of the same id."""
    session.delete()
    try:
        return client.session(session.id).settings["created_at"] != session.settings["created_at"]
    except NotFound:
        return True


def _copy(params):
    return {name: array.copy() for name, array in params.items()}


def _rosenbrock(x):
    rise, grads = x[1:] - x[:-1] ** 2, np.zeros_like(x)
    grads[:-1] = -40 * x[:-1] * rise - 2 * (1 - x[:-1])
    grads[1:] += 20 * rise
    return {"grads": {"x": grads}, "loss": float(np.sum(10 * rise**2 + (1 - x[:-1]) ** 2))}

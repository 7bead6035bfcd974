"""A gradient counts only if it was computed at the session's parameters."""

import numpy as np
import pytest

from tests.client.models import HALVING, SMALL, bits, draw, run, start

ASYNC = {"optimizer": HALVING, "workers": {"mode": "async"}}
ARRIVALS = {
    "session": lambda client, session: client.session(session.id),
    "import": lambda client, session: client.restore(session.checkpoint()),
    "restore": lambda client, session: session.restore(session.checkpoint()) or session,
    "fork": lambda client, session: session.fork(),
}
DETOURS = {
    "none": lambda session: None,
    "params": lambda session: session.params(),
    "load elsewhere": lambda session: session.load(draw(SMALL, 8)),
    "set_params": lambda session: session.set_params(session.params()),
    "eval": lambda session: session.params("eval"),
}


@pytest.mark.parametrize("detour", DETOURS.values(), ids=DETOURS)
@pytest.mark.parametrize("arrive", ARRIVALS.values(), ids=ARRIVALS)
def test_the_first_update_applies_only_at_the_sessions_weights(client, arrive, detour):
    session, params = start(client)
    session.update(params, draw(SMALL, 1))
    detour(session := arrive(client, session))
    reply = session.update(stale := draw(SMALL, 0), draw(SMALL, 9))
    assert (reply.applied, reply.replaced, bits(stale)) == (False, True, bits(params))
    assert "other parameters" in reply.reason and session.last == reply
    detour(session := arrive(client, session))
    assert session.update(params, draw(SMALL, 2)).applied
    assert bits(params) == bits(session.params()) == run(client, [1, 2])


@pytest.mark.parametrize("way", ["load", "params", "copy"])
def test_a_gradient_at_the_eval_view_is_not_applied(client, way):
    session = client.create(np.ones(1), optimizer=HALVING, ema=0.5)
    params = 1 + session.step([2]) + session.step([2])
    if way == "load":
        session.load(params, "eval")
    elif way == "params":
        params = session.params("eval")
    else:
        params[:] = session.params("eval")
    assert not session.update(params, [100]).applied
    assert session.update(params, [2]).applied
    assert params == session.params() == -2


@pytest.mark.parametrize("call", ["load", "set_params"])
def test_arrays_left_behind_by_a_call_on_others_are_put_right(client, call):
    session = client.create(params := np.zeros(1), optimizer=HALVING)
    session.update(params, [2])
    client.session(session.id).step([2])
    getattr(session, call)(np.full(1, -2.0))
    assert not session.update(params, [100]).applied
    assert params == session.params() == -2


@pytest.mark.parametrize("way", ["params", "load"])
def test_a_worker_that_read_the_weights_is_as_stale_as_they_are(client, proxied, proxy, way):
    fast = client.create(theirs := np.zeros(1), worker="fast", **ASYNC)
    slow = proxied.session(fast.id, worker="slow")
    if way == "params":
        params = slow.params()["w"]
    else:
        slow.load(params := np.ones(1))
    for _ in range(3):
        fast.update(theirs, [2])
    reply = slow.update(params.copy(), [2])
    assert (reply.applied, reply.staleness, proxy.count("/params")) == (True, 3, 1)


def test_evaluating_and_projecting_cost_no_further_download(proxied, proxy):
    session = proxied.create(params := np.ones(2), optimizer=HALVING, ema=0.5)
    for _ in range(2):
        session.update(params, [1, 2])
    for _ in range(3):
        session.load(np.empty(2), "eval")
        assert session.update(params, [1, 2]).applied
        session.set_params(params.clip(-1, 1, out=params))
        assert session.update(params, [1, 2]).applied
    assert proxy.count("GET") == 3

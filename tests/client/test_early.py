"""Steps whose parts go up before their gradient is whole."""

import gc
import multiprocessing
import sys
import threading
import time
import weakref
from contextlib import suppress
from itertools import count, groupby

import numpy as np
import pytest

import gradwire
from gradwire import Client
from tests.client.models import MIXED, bits, draw, run, start
from tests.support.proxy import answer, chunked, drop_reply, drop_request, relay
from tests.support.redis_servers import wait_until

PLACES = range(len(MIXED))


@pytest.fixture
def in_parts(proxy):
    with Client(proxy.url, parts=True, patience=5) as client:
        yield client


def begin(session, grads, places=PLACES, options=""):
    """Start an early step, and offer it these tensors of the gradient, the last first."""
    early = session._sender.start_early(session.stepper.status.position, PLACES, options)
    for place in reversed(places) if early else ():
        early.offer(place, grads[session.layout.names[place]])
    return early


@pytest.fixture(autouse=True)
def no_thread_is_left():
    others = set(threading.enumerate())  # Another test's optimizer may still have one.
    yield
    wait_until(
        lambda: "gradwire-early" not in str(set(threading.enumerate()) - others),
        "the thread has ended",
    )


SETTINGS = [
    {},
    {"wire": "int4"},
    {"clip": {"norm": 1e4}},
    {"optimizer": "lamb"},
    {"workers": {"mode": "sync", "count": 1}, "worker": 0, "wire": "int8"},
    {"workers": {"mode": "async"}, "worker": 0},
]


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("offered", [PLACES, PLACES[3:], []])
def test_an_early_step_is_sent_once_and_has_the_same_bits(
    client, in_parts, proxy, settings, offered
):
    session, params = start(in_parts, MIXED, **settings)
    for seed in 1, 2, 3:
        before = proxy.count("/parts/")
        begin(session, grads := draw(MIXED, seed), offered)
        if offered:
            wait_until(lambda before=before: proxy.count("/parts/") > before, "a part has gone")
        assert proxy.count("/step") == seed - 1
        session.update(params, grads)
    assert bits(params) == run(client, [1, 2, 3], MIXED, **settings)
    assert session._sender.early_steps == proxy.count("/step") == 3
    assert len({part.split("/")[-2] for part in proxy.requests if "/parts/" in part}) == 3


@pytest.mark.parametrize(
    "change", ["value", "sign of zero", "skip", "params", "settings", "cancel"]
)
def test_a_step_that_is_not_the_one_offered_is_sent_afresh(client, in_parts, change):
    def train(client, is_early):
        (session, params), grads = start(client, MIXED, wire="int8"), draw(MIXED, 1)
        grads["f"][0] = 0.0
        early = is_early and begin(session, grads)
        if change in ("value", "sign of zero"):
            grads["f"][0] = 5 if change == "value" else -0.0
        elif change == "skip":
            grads["b"] = None
        elif change == "params":
            session.set_params(params := draw(MIXED, 7))
        elif change == "settings":
            session.patch(groups=[{"match": ["b"], "average": True}])
        elif early:
            early.cancel()
        session.update(params, grads)
        assert not session._sender.early_steps
        return bits(params)

    assert train(in_parts, True) == train(client, False)


def test_a_slow_part_of_a_wrong_guess_does_not_displace_the_real_step(client, in_parts, proxy):
    def late(exchange):
        time.sleep(0.3)
        relay(exchange)

    session, params = start(in_parts, MIXED)
    proxy.once(late, "/parts/")
    begin(session, draw(MIXED, 2))
    wait_until(lambda: proxy.count("/parts/"), "a part has gone")
    session.update(params, draw(MIXED, 1))
    uploads = [part.split("/")[-2] for part in proxy.requests if "/parts/" in part]
    assert len(list(groupby(uploads))) == 2 and proxy.count("/step") == 1
    assert bits(params) == run(client, [1], MIXED)


@pytest.mark.parametrize("guess", ["&lr=5", "&lr=-1", "&weight=0"])
def test_the_options_of_the_real_step_count(client, in_parts, guess):
    session, params = start(in_parts, MIXED)
    begin(session, grads := draw(MIXED, 1), options=guess)
    session.update(params, grads)
    assert bits(params) == run(client, [1], MIXED)


@pytest.mark.parametrize("route", ["/1?", "/step"])
@pytest.mark.parametrize("fault", [drop_reply, drop_request, answer(503), chunked])
def test_a_fault_in_an_early_step_costs_only_a_resend(client, in_parts, proxy, route, fault):
    session, params = start(in_parts, MIXED, wire="int4")
    proxy.once(fault, route)
    for seed in 1, 2:
        begin(session, grads := draw(MIXED, seed))
        session.update(params, grads)
    assert bits(params) == bits(session.params()) == run(client, [1, 2], MIXED, wire="int4")


def test_an_early_step_that_gets_no_reply_is_finished_by_the_next_call(client, proxy):
    with Client(proxy.url, parts=True, patience=0) as impatient:
        session, params = start(impatient, MIXED, wire="int8")
        proxy.choose = lambda exchange: drop_reply if "/step" in exchange.path else relay
        begin(session, grads := draw(MIXED, 1))
        with pytest.raises(gradwire.Unreachable):
            session.update(params, grads)
        proxy.choose = lambda _: relay
        begin(session, grads := draw(MIXED, 2))
        session.update(params, grads)
    assert bits(params) == run(client, [1, 2], MIXED, wire="int8")


def test_a_bad_early_gradient_is_refused_and_changes_nothing(client, in_parts):
    session, params = start(in_parts, MIXED)
    begin(session, grads := draw(MIXED, 1) | {"f": np.full(7, np.nan, np.float32)})
    with pytest.raises(gradwire.Invalid, match="'f'"):
        session.update(params, grads)
    session.update(params, draw(MIXED, 2))
    assert bits(params) == run(client, [2], MIXED)


def test_guesses_that_are_always_wrong_become_rare(in_parts):
    session, params = start(in_parts, {"w": (600,)})
    tries = 0
    for seed in range(100):
        early = session._sender.start_early(session.stepper.status.position, [0], "")
        if early:
            early.offer(0, np.zeros(600))
            tries += 1
        session.update(params, draw({"w": (600,)}, seed))
    assert 3 <= tries <= 5


@pytest.mark.parametrize("settings", [{}, SETTINGS[4]])
def test_a_wrong_guess_frees_its_memory_without_the_garbage_collector(in_parts, settings):
    session, params = start(in_parts, MIXED, **settings)
    gc.disable()
    try:
        early = weakref.ref(begin(session, draw(MIXED, 2)))
        session.update(params, draw(MIXED, 1))
        assert early() is None
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_sends_the_step_afresh(client, in_parts, proxy):
    """It has neither the thread nor a right to the socket."""

    def finish():
        session.update(params, grads)
        sys.exit(session.early_steps or bits(params) != expected)

    expected = run(client, [1], MIXED)
    session, params = start(in_parts, MIXED)
    early = begin(session, grads := draw(MIXED, 1), [])
    (child := multiprocessing.get_context("fork").Process(target=finish, daemon=True)).start()
    child.join()
    early.cancel()
    assert child.exitcode == 0 and bits(session.params()) == expected


def test_ctrl_c_in_an_offer_does_not_leave_the_thread_locked_out(client, in_parts):
    """It is pressed as each function starts, in the standard library too."""

    def press(_, event, __):
        if event == "call" and next(places) == place:
            raise KeyboardInterrupt

    session, params = start(in_parts, MIXED)
    for place in count():
        early, places = begin(session, grads := draw(MIXED, place + 1), []), count()
        with np.errstate(), suppress(KeyboardInterrupt):
            sys.setprofile(press)
            early.offer(0, grads["a"])
            sys.setprofile(None)  # A press turns it off too.
        session.update(params, grads)
        if next(places) <= place:
            break
    assert session.early_steps == place + 1 > 5
    assert bits(params) == run(client, range(1, place + 2), MIXED)

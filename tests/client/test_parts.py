"""Steps in parts, the choice between the two ways, and lossy bodies."""

import socket

import numpy as np
import pytest

import gradwire
from gradwire import Client
from gradwire.stepping import groups as grouping
from gradwire.stepping.chooser import PartsChooser
from tests.client.models import HALVING, MIXED, bits, draw, run, start
from tests.support.proxy import answer, close_after, relay

MEGABYTE = 1 << 20
SETTINGS = {
    "adamw": {},
    "bfloat16": {"wire": "bfloat16"},
    "int8": {"wire": "int8"},
    "float64": {"dtype": "float64"},
    "clipped": {
        "clip": {"value": 1.5, "norm": 2},
        "groups": [{"match": ["[bf]"], "average": True}],
    },
    "clipped int8": {"clip": {"norm": 2}, "wire": "int8"},
}


@pytest.fixture
def in_parts(proxy):
    with Client(proxy.url, parts=True, patience=5) as client:
        yield client


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_previews_give_the_same_bits_as_one_request(client, in_parts, proxy, settings):
    def train(client):
        params = draw(MIXED, 0, settings.get("dtype", "float32"))
        session = client.create(params, optimizer="adamw", **settings)
        for seed, skipped in enumerate([{}, {"a": None, "b": None}, {}], 1):
            session.update(params, draw(MIXED, seed) | skipped)
        assert bits(session.params()) == bits(params)
        return bits(params)

    def note_commit(exchange):
        status, headers, body = exchange.forward()
        commits.append(headers["gradwire-body"])
        exchange.reply(status, headers, body)

    commits = []
    proxy.choose = lambda exchange: note_commit if "/step" in exchange.path else relay
    assert train(in_parts) == train(client)
    assert commits == ["previews"] * 3 and proxy.count("/parts/") >= 6


@pytest.mark.parametrize(
    "settings",
    [{"optimizer": "lamb"}, {"accumulate": 2}, {"workers": {"mode": "async"}, "worker": 0}],
)
def test_parts_work_without_previews_too(client, in_parts, settings):
    assert run(in_parts, [1, 2], MIXED, **settings) == run(client, [1, 2], MIXED, **settings)


def test_previews_from_before_a_change_are_not_used(client, in_parts, proxy):
    session, params = start(in_parts, MIXED, optimizer=HALVING)

    def patch_first(exchange):
        client.session(session.id).patch(optimizer={"lr": 1})
        relay(exchange)

    proxy.once(patch_first, "/2?")
    session.update(params, draw(MIXED, 0))
    assert not any(array.any() for array in params.values())


def test_a_closed_pipeline_goes_on_from_the_first_unanswered_part(client, in_parts, proxy):
    proxy.choose = lambda _: close_after
    assert run(in_parts, [1], MIXED) == run(client, [1], MIXED)
    parts = [request for request in proxy.requests if "/parts/" in request]
    assert len(parts) == len(set(parts)) == 4


@pytest.mark.parametrize("says_so", [True, False])
def test_pipelining_stops_behind_a_proxy_that_closes_after_each_reply(
    client, in_parts, proxy, says_so
):
    def close(exchange):
        status, headers, body = exchange.forward()
        exchange.reply(status, headers | ({"Connection": "close"} if says_so else {}), body)
        exchange.connection.shutdown(socket.SHUT_WR)
        exchange.hang_up()
        requests_wasted.append(exchange.rfile.read().count(b" HTTP/1.1\r\n"))

    session, params = start(in_parts, MIXED)
    requests_wasted, proxy.choose = [], lambda _: close
    for seed in range(1, 5):
        session.update(params, draw(MIXED, seed))
    assert bits(params) == run(client, range(1, 5), MIXED)
    # Unless it is told, the client finds out by sending one request.
    assert sum(count > (not says_so) for count in requests_wasted) <= 2


def test_a_part_that_goes_missing_starts_the_step_again(client, in_parts, proxy):
    proxy.once(answer(204, b""), "/1?")
    assert run(in_parts, [1], MIXED) == run(client, [1], MIXED)
    assert proxy.count("/step") == 2


def test_a_bad_last_part_changes_nothing(client, in_parts):
    session, params = start(in_parts, MIXED)
    with pytest.raises(gradwire.Invalid, match="'f'"):
        session.update(params, draw(MIXED, 1) | {"f": np.full(7, np.inf)})
    session.update(params, draw(MIXED, 2))
    assert bits(params) == run(client, [2], MIXED)


def test_the_clips_norm_does_not_match_the_groups_again_at_each_call(in_parts, monkeypatch):
    matched = []
    monkeypatch.setattr(grouping, "fnmatchcase", lambda *pair: matched.append(pair))
    groups = [{"match": ["a"], "average": True}, {"match": ["b", "c", "d"], "lr": 1}]
    session, params = start(in_parts, MIXED, clip={"norm": 1}, groups=groups)
    for seed in 1, 2, 3:
        session.patch(optimizer={"lr": seed})
        session.update(params, draw(MIXED, seed))
    assert 0 < len(matched) <= len(MIXED)


def test_parts_get_past_a_proxys_body_limit(client, proxied, proxy):
    session, params = start(proxied, MIXED)
    proxy.choose = lambda exchange: answer(413) if exchange.length > 20_000 else relay
    session.update(params, draw(MIXED, 1))
    proxy.requests.clear()
    session.update(params, draw(MIXED, 2))
    assert len({request.split("/")[5] for request in proxy.requests if "/parts/" in request}) == 1
    assert bits(params) == run(client, [1, 2], MIXED)
    proxy.choose = lambda _: answer(413)
    with pytest.raises(gradwire.TooLarge):
        session.update(params, draw(MIXED, 3))


def total_seconds(chooser, steps, plain, parts):
    total = 0
    for _ in range(steps):
        in_parts = chooser.in_parts(MEGABYTE, overlaps=True)
        chooser.record(in_parts, MEGABYTE, seconds := parts if in_parts else plain)
        total += seconds
    return total


@pytest.mark.parametrize("is_local", [True, False])
@pytest.mark.parametrize(("plain", "parts"), [(1, 2), (2, 1)])
def test_the_choice_costs_little_and_follows_a_change(is_local, plain, parts):
    chooser = PartsChooser(None, is_local)
    assert chooser.in_parts(MEGABYTE, overlaps=True) is not is_local
    assert total_seconds(chooser, 1000, plain, parts) <= 1020
    assert total_seconds(chooser, 10_000, parts, plain) <= 10_600


def test_parts_are_not_chosen_where_they_cannot_gain():
    chooser = PartsChooser(None, is_local=False)
    assert not chooser.in_parts(4004, overlaps=True)
    assert not chooser.in_parts(MEGABYTE, overlaps=False)


@pytest.mark.parametrize("size", [1, 257, 101_770, 11_689_512, 124_439_808, 5 * 10**9])
def test_part_sizes_keep_to_the_protocol(size):
    part_size = PartsChooser(True, True).part_size(size, 4 * size)
    assert part_size % 256 == 0 and size / part_size <= 4096
    assert 4 * part_size <= MEGABYTE or size > 1024 * MEGABYTE


@pytest.mark.parametrize("wire", ["bfloat16", "int8"])
def test_rounding_error_is_carried_forward(client, wire):
    params = {"w": np.zeros(2), "sometimes": np.zeros(2)}
    session = client.create(params, optimizer={"name": "sgd", "lr": 1}, wire=wire)
    gradient = np.array([1.003, 0.001])  # bfloat16 drops the 0.003, and int8 the 0.001.
    for step in range(100):
        session.update(params, {"w": gradient, "sometimes": gradient if step % 2 else None})
    assert params["w"] == pytest.approx(-100 * gradient, abs=0.02)
    assert params["sometimes"] == pytest.approx(-50 * gradient, abs=0.02)
    assert bits(params) == bits(session.params())


@pytest.mark.parametrize("wire", ["bfloat16", "int8"])
def test_a_refused_step_leaves_the_carried_error_as_it_was(client, wire):
    session, params = start(client, MIXED, wire=wire)
    session.update(params, draw(MIXED, 1))
    with pytest.raises(gradwire.Invalid):
        session.update(params, draw(MIXED, 9) | {"d": np.nan})
    session.fork().update(params, draw(MIXED, 2))
    assert bits(params) == run(client, [1, 2], MIXED, wire=wire)


@pytest.mark.parametrize("wire", ["bfloat16", "int8"])
@pytest.mark.parametrize("gone", ["no weight", "norm", "value"])
def test_the_rounding_of_a_gradient_that_is_gone_does_not_come_back(client, wire, gone):
    params, clip = np.zeros(3), {gone: 1} if gone in ("norm", "value") else None
    session = client.create(params, optimizer=HALVING, wire=wire, clip=clip)
    if gone == "no weight":
        session.patch(accumulate=2)
    session.update(params, [1e6, 333_333, 77_777], weight=int(gone != "no weight"))
    assert session.update(params, np.zeros(3)).grad_norm <= {"norm": 0.01, "value": 2}.get(gone, 0)


def test_rounding_error_goes_with_the_parameters_that_it_was_for(client):
    params = np.zeros(2)
    session = client.create(params, optimizer={"name": "sgd", "lr": 1}, wire="int8")
    session.update(params, [-1, 0.003])
    assert session.rounding_error[1] == pytest.approx(0.003)
    session.set_params(params)
    assert session.update(params, np.zeros(2)).grad_norm == 0


def test_one_lucky_step_does_not_switch_a_loopback_to_parts():
    chooser = PartsChooser(None, is_local=True)
    while not chooser.in_parts(MEGABYTE, overlaps=True):
        chooser.record(False, MEGABYTE, 1.0)
    for seconds in 0.5, 2.0:
        chooser.record(True, MEGABYTE, seconds)
    assert not chooser.prefers_parts(MEGABYTE)


@pytest.mark.parametrize(("plain", "tries_parts"), [(0.2, False), (20, True)])
def test_a_large_local_team_tries_parts_soon_only_if_its_link_is_slow(plain, tries_parts):
    chooser = PartsChooser(None, is_local=True)
    chooser.team_size = 100
    total_seconds(chooser, 20, plain, parts=plain / 2)
    assert chooser.prefers_parts(MEGABYTE) is tries_parts

"""Requests of an attempt that the client has given up, which reach the service later."""

import httpx
import pytest

import gradwire
from gradwire import Client
from tests.client.models import MIXED, SMALL, bits, draw, run, start
from tests.support.proxy import relay


def give_up_a_step(proxy, session, params):
    """Return the step's first request, which the service has not seen."""
    held = []

    def hold(exchange):
        headers = {"Content-Type": exchange.headers["Content-Type"]}
        held.append((exchange.path, headers, exchange.body))
        exchange.hang_up()

    proxy.choose = lambda exchange: hold if exchange.command == "PUT" else relay
    with pytest.raises(gradwire.Unreachable):
        session.update(params, draw(MIXED, 1))
    return held[0]


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, 2])
def test_a_late_part_costs_the_next_attempt_no_patience(service, client, proxy, shards):
    def deliver_then_relay(exchange):
        late_replies.append(httpx.put(service.url + path, headers=headers, content=body))
        relay(exchange)

    late_replies = []
    with Client(proxy.url, parts=True, patience=0) as impatient:
        session, params = start(impatient, MIXED, shards=shards)
        path, headers, body = give_up_a_step(proxy, session, params)
        proxy.choose = lambda _: relay
        proxy.once(deliver_then_relay, "/step")
        session.update(params, draw(MIXED, 2))
        assert [reply.is_success for reply in late_replies] == [True]
        assert bits(params) == bits(session.params()) == run(client, [1, 2], MIXED)


CHANGES = {
    "patch": lambda client, session, file: session.patch(optimizer="sgd"),
    "set_params": lambda client, session, file: session.set_params(draw(SMALL, 5)),
    "restore": lambda client, session, file: session.restore(file),
    "import": lambda client, session, file: client.restore(file, id=session.id, replace=True),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_late_change_spares_a_later_session_and_brings_none_back(
    http, client, proxied, proxy, change
):
    def hold(exchange):
        held.append((exchange.command, exchange.path, dict(exchange.headers), exchange.body))
        exchange.hang_up()

    def deliver():
        method, path, headers, body = held[0]
        return http.request(method, path, headers=headers, content=body).status_code

    held, (first, _) = [], start(proxied)
    file = first.checkpoint()
    proxy.choose = lambda exchange: relay if held or exchange.command == "GET" else hold
    change(proxied, first, file)
    first.delete()
    assert deliver() == 404
    later, params = start(client, id=first.id)
    assert not later.joined
    later.update(params, draw(SMALL, 1))
    before = later.checkpoint()
    assert deliver() == 404
    assert later.checkpoint() == before

    change(proxied, first, file)  # A call that is under way is for the session that has the id.
    assert later.checkpoint() != before


def test_a_restore_still_makes_a_session_that_has_gone(client):
    session, params = start(client)
    file = session.checkpoint()
    session.delete()
    session.restore(file)
    assert bits(session.params()) == bits(params)


@pytest.mark.parametrize("text", ["", "today", "nan", "1, 2"])
def test_a_creation_time_that_is_no_number_is_refused(http, client, text):
    path, headers = f"/v1/sessions/{start(client)[0].id}", {"Gradwire-Created-At": text}
    reply = http.patch(path, json={"ema": 0.5}, headers=headers)
    assert (reply.status_code, "Gradwire-Created-At" in reply.text) == (422, True)

"""Requests of an attempt that the client has given up, which reach the service during the next."""

import httpx
import pytest

import gradwire
from gradwire import Client
from tests.client.models import MIXED, bits, draw, run, start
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

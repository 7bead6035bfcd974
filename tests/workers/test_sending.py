"""The Python client sends a gradient, and goes away."""

import asyncio

import numpy as np
import pytest

from gradwire import AsyncClient, Client, Invalid, Rows, SendReply
from tests.client.models import bits, draw
from tests.workers.team import DESCENT

PAIRS = {"mode": "population", "count": 2}


def test_a_client_loads_sends_and_goes(client):
    id = client.create(np.zeros(1), optimizer=DESCENT, workers=PAIRS).id
    a, b, late = (client.session(id, worker=name) for name in ("a", "b", "late"))
    assert a.send([2]) == a.send([2]) == SendReply(0, True, False, None)
    assert b.send([4]) == SendReply(1, False, True, None)
    assert "closed before" in late.send([100]).reason
    assert "already sent" in b.send([100]).reason
    b.load(params := np.zeros(1))
    assert (params.tolist(), b.send([1]).pending) == ([-3], True)
    assert b.close_round(1) == b.close_round(1) == 2
    assert b.params().tolist() == [-4]


def test_a_client_that_has_sent_can_still_wait_for_the_result(client):
    a = client.create(params := np.zeros(1), worker="a", optimizer=DESCENT, workers=PAIRS)
    a.send([2])
    client.session(a.id, worker="b").send([4])
    assert a.update(params, [2]).applied
    assert params.tolist() == [-3]


@pytest.mark.parametrize("workers", [PAIRS | {"count": 1}, {"mode": "async"}], ids=str)
@pytest.mark.parametrize("wire", [None, "int8"])
@pytest.mark.parametrize("parts", [False, True])
def test_sending_gives_the_bits_of_waiting(url, workers, wire, parts):
    shapes = {"w": (300_000,)}
    sent, waited = draw(shapes, 0), draw(shapes, 0)
    with Client(url, parts=parts) as client:
        settings = {"worker": "a", "workers": workers, "wire": wire, "clip": {"norm": 1e6}}
        sender, waiter = client.create(sent, **settings), client.create(waited, **settings)
        for step in range(1, 4):
            assert sender.send(draw(shapes, step)).applied
            sender.load(sent)
            waiter.update(waited, draw(shapes, step))
    assert bits(sent) == bits(waited)


def test_sparse_rows_can_be_sent(client):
    session = client.create({"w": np.zeros((2, 1))}, worker="a", optimizer=DESCENT, workers=PAIRS)
    assert session.send({"w": Rows(np.array([1]), np.array([[3.0]]))}).pending
    session.close_round(0)
    assert session.params()["w"].tolist() == [[0], [-3]]


def test_an_async_client_sends_too(url):
    async def run():
        async with AsyncClient(url) as client:
            a = await client.create(np.zeros(1), worker="a", optimizer=DESCENT, workers=PAIRS)
            return (await a.send([2])).pending, await a.close_round(0), (await a.params()).tolist()

    assert asyncio.run(run()) == (True, 1, [-2])


def test_a_caller_without_workers_must_wait(client):
    with pytest.raises(Invalid, match="population or async"):
        client.create(np.zeros(1)).send([1])

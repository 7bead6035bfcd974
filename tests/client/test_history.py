"""Metrics, the history, tags and the search, through both clients."""

import asyncio
import math
import secrets

import numpy as np
import pytest

from gradwire import AsyncClient, Invalid, LocalRounds
from tests.support.histories import with_history


@pytest.fixture(scope="module")
def long(client):
    empty = client.create([0.0], optimizer="sgd").checkpoint()
    return client.restore(with_history(empty, np.arange(1.0, 2501)))


def test_the_history_has_every_step_unless_asked_for_fewer(long):
    assert [point["loss"] for point in long.history()] == [*range(1, 2501)]
    assert [point["step"] for point in long.history(first=0, last=np.int64(1500))] == [
        *range(1, 1501)
    ]
    few = long.history(points=2)
    assert (len(few), few[-1]["loss"]) == (2, 2500)


@pytest.mark.parametrize("bad", [{"points": -1}, {"first": -1}, {"last": "1&points=2"}])
def test_a_bad_range_is_refused(long, bad):
    with pytest.raises(Invalid, match=next(iter(bad))):
        long.history(**bad)


def test_reports_count_once_for_each_name(service):
    async def run():
        async with AsyncClient(service.url) as client:
            session = await client.create([0.0])
            for name, value in [("a", 1), ("a", 2), ("b", -math.inf), (None, 3)]:
                await session.metric(value, name, report=0)
            return await session.history(last=0)

    (point,) = asyncio.run(run())
    assert (point["metric"], point["metrics"]) == (3, {"a": 1, "b": None})
    assert point["not_finite"] == {"metrics.b": "-Infinity"}


def test_tags_are_set_changed_and_searched(client):
    word = f"{secrets.token_hex(4)}&é+1"
    session = client.create([0.0], tags={"sweep": word, "seed": np.int64(1)})
    assert session.patch(tags={"seed": None})["tags"] == {"sweep": word}
    copy = session.fork(tags={"arm": "b"})
    rounds = LocalRounds(client, [np.zeros(1)], tags=[word])
    found = {each["id"] for each in client.sessions(word)}
    assert found == {session.id, copy.id, rounds.session.id}
    assert [each["id"] for each in client.sessions(search=f"arm=b {word}")] == [copy.id]

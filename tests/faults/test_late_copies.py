"""A copy of a request that arrives late, as from a replica that was paused, changes nothing."""

import httpx
import numpy as np
import pytest

from gradwire import Client
from gradwire.team import Team
from gradwire.transport.effects import blocking
from tests.support.proxy import Proxy, relay
from tests.support.service import Service

TEAM = {"workers": {"mode": "sync", "count": 2}}


class Recorder(Proxy):
    """Keeps each request, so that a test can deliver it again to another replica."""

    def __init__(self, service, other):
        super().__init__(service.port)
        self._url, self.kept = other.url, []
        self.choose = lambda _: self._keep

    def _keep(self, exchange):
        self.kept.append((exchange.command, exchange.path, dict(exchange.headers), exchange.body))
        relay(exchange)

    def deliver(self, request):
        method, path, headers, body = request
        options = {"headers": headers, "content": body, "trust_env": False, "verify": False}
        return httpx.request(method, self._url + path, **options)


@pytest.fixture(scope="module")
def other(redis):
    with Service(redis=redis.url) as replica:
        yield replica


@pytest.fixture
def recorder(service, other):
    with Recorder(service, other) as recorder:
        yield recorder


@pytest.fixture
def recorded(recorder):
    with Client(recorder.url) as client:
        yield client


@pytest.mark.parametrize(
    ("actions", "role"),
    [
        ([("old", "start"), ("new", "start")], "undecided"),
        ([("new", "start"), ("new", "follow"), ("new", "join")], "peer"),
        ([("new", "start"), ("new", "withdraw"), ("new", "join")], "peer"),  # It did nothing.
    ],
)
def test_an_action_in_the_roll_call_does_not_undo_a_later_one(recorded, recorder, actions, role):
    session, call = recorded.create(np.zeros(1), **TEAM), blocking(recorded.link.call)
    path = f"/sessions/{session.id}/roll"
    for token, action in actions:
        call("POST", path, {"worker": "0", "token": token, "action": action})
    assert recorder.deliver(recorder.kept[-2]).status_code == 200
    roll = call("GET", f"{path}?worker=0&token=new")
    assert (roll["is_current"], roll["role"]) == (True, role)
    session.delete()


POPULATION = {"workers": {"mode": "population", "count": 5}}
CHANGES = {
    "metric": ({}, lambda _, session: session.metric(1)),
    "leave": (TEAM, lambda _, session: session.leave("0")),
    "join": (TEAM, lambda client, s: (s.leave("0"), client.session(s.id, worker="0"))),
    "roll": (TEAM, lambda client, s: Team(client, s.id, "0", s.settings["created_at"]).close()),
    "close": (POPULATION, lambda _, session: session.close_round(0)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_spares_a_later_session_of_its_id(client, recorded, recorder, name):
    settings, change = CHANGES[name]
    first = recorded.create(np.zeros(1), **settings)
    change(recorded, first)
    late = [request for request in recorder.kept[1:] if "Idempotency-Key" in request[2]]
    assert len(late) > 1  # The first gave the session its parameters.
    first.delete()
    later = client.create(shapes={"params": 1}, id=first.id, **settings)
    for request in late:
        reply = recorder.deliver(request)
        assert (reply.status_code, reply.json()["created_at"]) == (
            404,
            later.settings["created_at"],
        )
    assert later.info()["updated_at"] == later.settings["updated_at"]
    later.delete()

"""Two replicas with tokens, on a Redis of their own, which each test finds empty."""

from contextlib import ExitStack

import pytest

from tests.admin.team import MAX_SESSIONS, TOKENS, Team
from tests.support.redis_servers import RedisServer
from tests.support.redis_tap import Tap
from tests.support.service import Service


@pytest.fixture(scope="session")
def running_team():
    with RedisServer() as redis, Tap(redis) as tap, ExitStack() as stack:
        env = {"GRADWIRE_TOKENS": TOKENS, "GRADWIRE_MAX_SESSIONS": str(MAX_SESSIONS)}
        replicas = [Service(redis=store.url, env=env) for store in (redis, tap)]
        for replica in replicas:
            stack.push(replica).start(wait=False)
        for replica in replicas:
            replica.wait_until_ready()
        yield Team(redis, tap, replicas, stack)


@pytest.fixture
def team(running_team):
    yield running_team
    for session in running_team.listed():
        running_team.admin(session["owner"]).delete(f"/v1/sessions/{session['id']}")

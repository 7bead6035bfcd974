"""Checking a session's token at a replica where the session is busy."""

import asyncio

import pytest

from gradwire.protocol.errors import Unauthorized
from gradwire_service.sessions import Proof, tokens
from tests.support.replicas import at_two_replicas

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.parametrize("is_step", [False, True])
async def test_a_token_that_is_not_known_does_not_queue_among_the_steps(redis, is_step):
    async with at_two_replicas(redis) as (session, _), asyncio.timeout(20):
        await tokens.grant(session, "worker", None, None, None, None)
        async with session:
            with pytest.raises(Unauthorized):
                await tokens.verify(session, Proof("0" * 16, "0" * 64), is_step)

"""Two replicas move one session at once, as when a move is resent while it is still under way."""

import asyncio
from contextlib import suppress

import pytest

from gradwire.protocol.errors import NotFound, Unavailable
from gradwire_service.sessions import Move, SessionKey, describe, edit, unique_name
from tests.history.test_archive import ignore
from tests.support.replicas import at_two_replicas

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def resent(request):
    while True:
        with suppress(Unavailable):
            return await request()


async def move(session, target):
    await resent(Move(session, session.replica.session(target), None, ignore).run)


async def tag(session, name):
    """Whether the change was made. It is refused if the session has gone by then."""
    try:
        await resent(lambda: edit.patch(session, {"tags": {name: 1}}, False, None))
    except NotFound:
        return False
    return True


@pytest.mark.parametrize("shards", [1, 2])
async def test_changes_that_are_ahead_of_both_moves_do_not_wait_for_them(redis, shards):
    target = SessionKey("", unique_name())
    async with at_two_replicas(redis, shards=shards) as sessions, asyncio.timeout(20):
        replicas = [session.replica for session in sessions]
        async with sessions[0], sessions[1]:
            changes = asyncio.gather(*map(tag, sessions, "ab"))
            moves = asyncio.gather(*(move(each, target) for each in sessions))
            while not all(replica.shards.pauses.are_any for replica in replicas):  # noqa: ASYNC110
                await asyncio.sleep(0.001)
        made = {name for name, is_made in zip("ab", await changes, strict=True) if is_made}
        await moves
        assert (await describe.show(replicas[0].session(target)))["tags"].keys() == made
        assert await replicas[0].existing(sessions[0].key) is None
        await replicas[0].delete(target)

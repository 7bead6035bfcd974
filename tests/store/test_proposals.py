"""Two processes may propose one commit to a slice, each with arrays of its own."""

import pytest

from gradwire_service.store import SLICES, Listing, Record, SessionKey, journal_at
from tests.support.redis_servers import RedisServer

pytestmark = pytest.mark.anyio


@pytest.fixture
def redis():
    """With no service, which would sweep away a slice that has no session."""
    with RedisServer() as server:
        yield server


async def test_the_second_is_not_told_that_its_own_record_is_stored(redis):
    key, listing = SessionKey(SLICES, "/s/e/0/0"), Listing(b"{}", None)
    journal = journal_at(redis.url, None)
    await journal.open(lambda _: None)
    try:
        await journal.create(key, Record(0, "a", "", b""), listing)
        assert await journal.append(key, Record(1, "b", "a", b"", b"first"), listing, False)
        assert not await journal.append(key, Record(1, "b", "a", b"", b"second"), listing, False)
        assert [record.inline for record in (await journal.read(key, 0)).records] == [b"first"]
    finally:
        await journal.close()

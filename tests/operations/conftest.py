import pytest

from tests.support.redis_servers import RedisServer


@pytest.fixture(scope="module")
def own_redis():
    with RedisServer() as server:
        yield server

import pytest

from tests.operations.tools import connect
from tests.support.redis_servers import RedisServer
from tests.support.service import Service


@pytest.fixture(scope="session")
def impatient(redis):
    """A service that waits one second for a caller."""
    with Service("--max-stall-seconds", "1", redis=redis.url) as service:
        yield service


@pytest.fixture
def impatient_http(impatient):
    with connect(impatient) as http:
        yield http


@pytest.fixture(scope="module")
def own_redis():
    with RedisServer() as server:
        yield server

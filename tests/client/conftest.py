import pytest

from gradwire import Client
from tests.support.proxy import Proxy
from tests.support.service import Service


@pytest.fixture
def proxy(service):
    with Proxy(service.port) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def urls(service, redis):
    """Of two replicas on one Redis."""
    with Service(redis=redis.url) as other:
        yield [service.url, other.url]


@pytest.fixture(scope="module", params=["one URL", "two URLs", "streamed"])
def any_client(request, urls):
    given = urls[0] if request.param == "one URL" else urls
    with Client(given, parts=request.param == "streamed" or None) as client:
        yield client


@pytest.fixture
def proxied(proxy):
    with Client(proxy.url) as client:
        yield client


@pytest.fixture
def impatient(proxy):
    with Client(proxy.url, patience=0) as client:
        yield client

import pytest

from gradwire import Client
from tests.support.proxy import Proxy


@pytest.fixture
def proxy(service):
    with Proxy(service.port) as proxy:
        yield proxy


@pytest.fixture
def watched(proxy):
    """A client whose requests the proxy lists, one for each step."""
    with Client(proxy.url, parts=False) as client:
        yield client

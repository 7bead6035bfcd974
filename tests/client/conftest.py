import pytest

from gradwire import Client
from tests.support.proxy import Proxy


@pytest.fixture
def proxy(service):
    with Proxy(service.port) as proxy:
        yield proxy


@pytest.fixture
def proxied(proxy):
    with Client(proxy.url) as client:
        yield client


@pytest.fixture
def impatient(proxy):
    with Client(proxy.url, patience=0) as client:
        yield client

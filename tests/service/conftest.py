import httpx
import pytest

from tests.service.calls import DTYPES, ENCODINGS, Session
from tests.support.service import Service


@pytest.fixture
def create(http):
    """Makes sessions, and deletes them afterwards."""
    made = []

    def create(params=None, **settings):
        made.append(Session.create(http, params, **settings))
        return made[-1]

    yield create
    for session in made:
        session.request("DELETE")


@pytest.fixture(params=ENCODINGS, ids=["json", "raw", "safetensors"])
def encoding(request):
    return request.param


@pytest.fixture(params=DTYPES)
def dtype(request):
    return request.param


@pytest.fixture(scope="session")
def second_service(redis):
    """On the same Redis as `service`. Tests may restart it."""
    with Service(redis=redis.url) as service:
        yield service


@pytest.fixture(scope="session")
def replica(second_service):
    with httpx.Client(base_url=second_service.url, trust_env=False, timeout=120) as http:
        yield http

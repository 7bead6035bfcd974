from contextlib import ExitStack, closing

import pytest

from tests.support.service import Service
from tests.workers.team import Team


@pytest.fixture
def url(service):
    return service.url


@pytest.fixture
def form(http, url):
    """Makes a `Team` on the service at `url`."""
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(
            closing(Team(http, url, *args, **options))
        )


@pytest.fixture(scope="module")
def replica_url(redis):
    """Of another service on the same Redis."""
    with Service(redis=redis.url) as service:
        yield service.url

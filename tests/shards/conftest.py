import pytest

from tests.service.conftest import create, replica, second_service  # noqa: F401


@pytest.fixture(scope="session")
def urls(service, second_service):  # noqa: F811
    """Two replicas on the shared Redis."""
    return [service.url, second_service.url]

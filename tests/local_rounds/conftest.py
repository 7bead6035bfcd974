import uuid

import pytest

from tests.client.conftest import impatient, proxy  # noqa: F401


@pytest.fixture
def id():
    return uuid.uuid4().hex

import pytest

from gradwire import Client
from tests.operations.tools import connect
from tests.support.service import Service

OWNER, OTHER, ADMIN = "owners-secret", "others-secret", "admins-secret"
NAMES = {"GRADWIRE_TOKENS": f"lab:{OWNER},rival:{OTHER},ops:{ADMIN} admin"}


@pytest.fixture(scope="session")
def guarded(redis):
    with Service("--log-level", "debug", redis=redis.url, env=NAMES) as service:
        yield service


@pytest.fixture(scope="session")
def owner(guarded):
    with connect(guarded, OWNER) as http:
        yield http


@pytest.fixture(scope="session")
def lab(guarded):
    with Client(guarded.url, OWNER) as client:
        yield client


def mint(owner, path, role="worker", **more):
    reply = owner.post(f"{path}/tokens", json={"role": role, **more})
    assert reply.status_code == 201, reply.text
    return reply.json()


def bearing(token):
    return {"Authorization": f"Bearer {token['token']}"}

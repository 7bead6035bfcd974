"""A session never opens with other bits because its plug-in was edited or removed."""

import numpy as np
import pytest

from gradwire import Client, Conflict
from tests.plugins.files import HEAVY_BALL, write
from tests.support.service import Service

pytestmark = pytest.mark.slow

HEAVY = {"name": "heavy", "lr": 1}
EDITED = HEAVY_BALL.replace("PULL = 0.5", "PULL = 2.0")
RECORDED = """
    SIZE = 1.0

    class Plain(NumpyRule):
        name: Literal["plain"] = "plain"

        def state_shapes(self, shape):
            return {"pairs": (2, 3)}

        def delta(self, g, w, state, at):
            return -SIZE * at.lr * g

    class Flat(Schedule):
        name: Literal["flat"] = "flat"

        def multiplier(self, k):
            return SIZE

    class First(Aggregator):
        name: Literal["first"] = "first"

        def combine(self, gradients, weights):
            return SIZE * gradients[0]
"""


@pytest.fixture
def file(tmp_path):
    return write(tmp_path / "mine.py", HEAVY_BALL, RECORDED)


@pytest.fixture(params=["sqlite", "redis"])
def service(request, redis, file):
    store = {"redis": redis.url} if request.param == "redis" else {}
    with Service("--plugin", str(file), **store) as service:
        yield service


@pytest.fixture
def client(service):
    with Client(service.url) as client:
        yield client


def trained(client, **settings):
    session = client.create(np.zeros(1), **settings)
    session.step([1.0])
    session.step([1.0])
    return session


def test_old_steps_are_not_replayed_by_edited_code(service, client, file):
    session, other = trained(client, optimizer=HEAVY), trained(client, optimizer="sgd")
    moved_on = trained(client, optimizer=HEAVY)
    moved_on.patch(optimizer="sgd")
    service.kill()
    write(file, EDITED, RECORDED)
    service.start()
    for attempt in (session.params, session.fork, moved_on.params, lambda: session.step([1.0])):
        with pytest.raises(Conflict, match="plug-in for heavy has been edited"):
            attempt()
    assert len(session.history()) == 2 and other.step([1.0]) < 0
    assert trained(client, optimizer=HEAVY).params() == -4

    # What the message advises.
    write(file, "# The same code.", HEAVY_BALL, RECORDED)
    service.restart()
    assert session.params() == moved_on.params() == -2.5
    write(file, EDITED, RECORDED)
    assert service.terminate() == 0
    service.start()
    assert session.params() == moved_on.params() == -2.5
    assert session.step([1.0]) == -4


@pytest.mark.parametrize("service", ["sqlite"], indirect=True)
def test_a_new_default_reaches_no_old_step_through_a_group(service, client, file):
    grouped = trained(client, optimizer="sgd", groups=[{"match": "w", **HEAVY}])
    plain = trained(client, optimizer=HEAVY)
    service.kill()
    write(file, HEAVY_BALL.replace("float = 1.0", "float = 3.0"), RECORDED)
    service.start()
    assert plain.params() == -2.5
    with pytest.raises(Conflict, match="plug-in for heavy has been edited"):
        grouped.params()


@pytest.mark.parametrize("service", ["sqlite"], indirect=True)
def test_an_edited_validator_reaches_no_old_step(service, client, file):
    validator = """
        @field_validator("boost")
        @classmethod
        def capped(cls, boost):
            return min(boost, CAP)
    """
    imports = "from pydantic import field_validator\n"
    write(file, imports, HEAVY_BALL + validator.replace("CAP", "5.0"))
    service.restart()
    session = trained(client, optimizer=HEAVY | {"boost": 4})
    service.kill()
    write(file, imports, HEAVY_BALL + validator.replace("CAP", "3.0"))
    service.start()
    with pytest.raises(Conflict, match="plug-in for heavy has been edited"):
        session.params()


@pytest.mark.parametrize("service", ["sqlite"], indirect=True)
def test_state_is_not_read_in_another_shape_of_the_same_size(service, client, file):
    session = trained(client, optimizer="plain")
    write(file, HEAVY_BALL, RECORDED.replace("(2, 3)", "(3, 2)"))
    service.terminate()
    service.start()
    with pytest.raises(Conflict, match="no longer fits this session's in pairs"):
        session.params()


def test_what_is_recorded_may_be_edited_at_any_time(service, client, file):
    session = trained(client, optimizer={"name": "plain", "lr": 1}, schedule="flat", reduce="first")
    service.kill()
    write(file, HEAVY_BALL, RECORDED.replace("1.0", "2.0"))
    service.start()
    assert session.params() == -2 and session.step([1.0]) == -8


def test_a_session_waits_for_its_state_or_its_plug_in_to_come_back(service, client, file):
    session, doomed = trained(client, optimizer=HEAVY), trained(client, schedule="flat")
    service.terminate()
    for classes, cause in [
        ([HEAVY_BALL.replace('"m"', '"v"')], "no longer fits this session's in m, v"),
        ([HEAVY_BALL.replace("boost", "gain")], "whose options have changed.*'boost'"),
        ([RECORDED.replace("flat", "level")], "has not loaded.*unknown optimizer 'heavy'"),
    ]:
        write(file, *classes)
        service.start()
        with pytest.raises(Conflict, match=cause):
            session.step([1.0])
        service.terminate()
    service.start()
    assert {session.id, doomed.id} <= {each["id"] for each in client.sessions()}
    doomed.delete()
    write(file, HEAVY_BALL)
    service.restart()
    assert session.step([1.0]) == -1.75

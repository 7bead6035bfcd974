"""A DELETE that names the session's `created_at` removes that session or none."""

import numpy as np
import pytest

from tests.admin.team import TAPPED
from tests.service.calls import SGD, Session, ok, refused

pytestmark = pytest.mark.slow

PARAMS = {"w": np.zeros(3)}


def create(team):
    return Session.create(team.http("vision"), PARAMS, id="run", optimizer=SGD)


def delete(team, session):
    tapped = session.on(team.http("vision", replica=TAPPED))
    return tapped.request("DELETE", params={"created_at": session.created["created_at"]})


def test_a_later_session_is_spared_unless_the_delete_is_plain(team):
    first = create(team)
    ok(delete(team, first), 204)
    assert "created_at" not in refused(delete(team, first), 404)
    later = create(team)
    problem = refused(delete(team, first), 404, "is unchanged")
    assert problem["created_at"] == later.show()["created_at"]
    for text in ("", "now", "nan", "inf"):
        refused(later.request("DELETE", params={"created_at": text}), 422, "created_at")
    ok(first.request("DELETE"), 204)
    assert team.names() == []


def test_so_is_one_that_is_made_between_the_check_and_the_deletion(team):
    def make_again():
        ok(first.request("DELETE"), 204)
        create(team).step(PARAMS)

    first = create(team)
    with team.before_deleting("vision:run", make_again):
        refused(delete(team, first), 404, "is unchanged")
    assert first.show()["step"] == 1


def test_steps_that_keep_landing_do_not_put_it_off(team):
    session = create(team)
    with team.before_deleting("vision:run", *[lambda: session.step(PARAMS)] * 3):
        ok(delete(team, session), 204)
    assert (team.deletions, team.names()) == (1, [])


@pytest.mark.parametrize("field", ["snapshot", "summary", "commit:0"])
def test_a_session_that_cannot_be_read_is_deleted_too(team, field):
    session = create(team)
    team.redis.client().hset("gradwire:{vision:run}", field, b"\xff")
    ok(delete(team, session), 204)
    assert team.names() == []

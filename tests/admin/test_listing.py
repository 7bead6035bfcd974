"""An admin's list of every owner's sessions."""

import numpy as np
import pytest

from tests.service.calls import Session, ok, refused

pytestmark = pytest.mark.slow

PARAMS = {"w": np.zeros(3)}
ROUTE = "/v1/admin/sessions"


def test_every_owner_is_listed_in_pages_and_no_slice_is(team):
    names = ["-/a", "-/b", "gone/a", "speech/a", "speech/b", "speech/c", "vision/a"]
    for owner, id in (name.split("/") for name in reversed(names)):
        team.create(owner, id, PARAMS, tags=[f"is-{id}"])
    Session.create(team.http("vision"), id="wide", shapes={"w": [1 << 17]}, shards=2)
    names.append("vision/wide")
    for limit in (1, 2, 3, 8):
        found, after = [], ""
        while after is not None:
            page = ok(team.http("ops").get(ROUTE, params={"after": after, "limit": limit})).json()
            assert 0 < len(page["sessions"]) <= limit
            found += ["{owner}/{id}".format_map(each) for each in page["sessions"]]
            after = page["next"]
        assert found == names
    assert team.names(search="IS-B") == ["-/b", "speech/b"]
    assert team.names(owner="-") == ["-/a", "-/b"]
    assert team.names(owner="speech", after="speech/a", limit=1) == ["speech/b"]
    assert team.names(owner="nobody") == []


def test_only_an_admin_sees_it_and_a_bad_query_is_refused(team):
    refused(team.http("vision").get(ROUTE), 403, "Only an admin", "name:secret admin")
    refused(team.http("vision").get(ROUTE, params={"owner": "vision"}), 403)
    for name, value in [("owner", "~"), ("owner", ""), ("after", "a"), ("after", "~/a")]:
        refused(team.http("ops").get(ROUTE, params={name: value}), 422, name)


def test_a_session_that_cannot_be_read_is_listed_all_the_same(team):
    for id in ("lost", "sound", "torn"):
        Session.create(team.http("vision"), PARAMS, id=id)
    store = team.redis.client()
    store.hdel("gradwire:{vision:lost}", "snapshot")
    store.hset("gradwire:{vision:torn}", "summary", b"\xff{")
    assert team.names() == ["vision/lost", "vision/sound", "vision/torn"]
    assert team.names(search="torn") == ["vision/torn"]
    assert len(ok(team.http("vision").get("/v1/sessions")).json()["sessions"]) == 3

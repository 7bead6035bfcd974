"""A session's tags, and searching the list."""

import pytest

from tests.service.calls import Session, new_id, ok, refused
from tests.service.test_checkpoints import rewritten


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        (["b", "a", "=1+1 <b>\n"], ["b", "a", "=1+1 <b>\n"]),
        (
            {"name": "é", "seed": 1, "p": 0.5, "on": True},
            {"name": "é", "seed": 1, "p": 0.5, "on": True},
        ),
        ({"zero": 0, "off": False, "empty": ""}, {"zero": 0, "off": False, "empty": ""}),
        ("alone", ["alone"]),
        ({"boxed": ["as R does"], "gone": None}, {"boxed": "as R does"}),
        ([], None),
        ({}, None),
    ],
    ids=str,
)
def test_they_come_back_as_written(create, replica, http, given, shown):
    session = create({"w": [0]}, tags=given)
    (listed,) = ok(http.get("/v1/sessions", params={"search": session.id})).json()["sessions"]
    assert repr(session.on(replica).show()["tags"]) == repr(listed["tags"]) == repr(shown)


def test_objects_merge_and_lists_replace(create):
    session = create({"w": [0]}, tags={"name": "a", "seed": 1})
    assert session.patch(tags={"name": "b", "data": "x"})["tags"].keys() == {"name", "seed", "data"}
    assert session.patch(tags={"seed": None, "data": None})["tags"] == {"name": "b"}
    assert session.patch(tags=["c"])["tags"] == ["c"]
    assert session.patch(tags=None)["tags"] is None


def test_copies_have_them_and_joiners_need_not(create, http):
    plain = create({"w": [0]}).checkpoint()
    session = create({"w": [0]}, tags={"seed": 1})
    joined = ok(http.post("/v1/sessions", json={"id": session.id, "params": {"w": [0]}}))
    restored = ok(session.send_checkpoint(rewritten(plain)))
    assert joined.json()["tags"] == restored.json()["tags"] == {"seed": 1}
    copies = session.fork(tags={"fork": True}), Session.restore(http, session.checkpoint())
    assert [each.created["tags"] for each in copies] == [{"seed": 1, "fork": True}, {"seed": 1}]
    for each in copies:
        each.request("DELETE")


@pytest.mark.parametrize(
    "tags", [5, [1], [["a", "b"]], {"a": {"b": 1}}, {"a": [1, 2]}, ["x" * 2000]]
)
def test_other_values_are_refused(create, tags):
    refused(create({"w": [0]}).request("PATCH", json={"tags": tags}), 422, "tags")


def test_a_joiners_tags_are_patched_in_and_outlast_any_saved_state(create, http):
    session = create({"w": [0]}, tags={"seed": 1, "data": "x"})
    saved, again = session.checkpoint(), {"id": session.id, "params": {"w": [0]}}
    joined = ok(http.post("/v1/sessions", json=again | {"tags": {"seed": 2}})).json()
    restored = ok(session.send_checkpoint(saved)).json()
    assert joined["tags"] == restored["tags"] == {"seed": 2, "data": "x"}
    with session.unchanged():
        ok(http.post("/v1/sessions", json=again | {"tags": {"seed": 2}}))
    new_run = rewritten(create({"w": [0]}).checkpoint(), ledger=None)
    assert ok(session.send_checkpoint(new_run)).json()["tags"] is None


def test_a_search_finds_each_word_in_ids_optimizers_and_tags(create, http):
    mark = new_id()
    create({"w": [0]}, id=f"{mark}-a", optimizer="sgd", tags={"Straße": True, "seed": 12})
    create({"w": [0]}, id=f"{mark}-b", workers={"mode": "async"}, tags=["c++"])
    create({"w": [0]}, id=f"{mark}-c")

    def found(words, **query):
        page = ok(http.get("/v1/sessions", params={"search": f"{mark} {words}", **query})).json()
        return "".join(each["id"][-1] for each in page["sessions"]), page["next"]

    searches = ["", "SGD", "strasse=true", "seed=12", "async C++", "sgd async", "seed=1"]
    assert [found(words)[0] for words in searches] == ["abc", "a", "a", "a", "b", "", ""]
    assert found("adam", limit=1) == ("b", f"{mark}-b")
    assert found("adam", limit=1, after=f"{mark}-b") == ("c", None)

"""What the service writes, it reads back, and it shows a fact the same way everywhere."""

import pytest

from tests.service.calls import SGD, Session, new_id, ok, refused

ONE = {"w": [1]}
SYNC = {"mode": "sync", "count": 3}
CREATION = {"params": ONE, "optimizer": SGD, "workers": SYNC}


def join(http, id, **changes):
    return http.post("/v1/sessions", json=CREATION | {"id": id} | changes)


@pytest.fixture
def session(create):
    return create(**CREATION)


@pytest.mark.parametrize(
    "change",
    [{"workers": {"quorum": 2}}, {"optimizer": {"lr": 0.5}}, {"optimizer": "adam"}, {"ema": 0.5}],
    ids=str,
)
@pytest.mark.parametrize("way", ["import", "fork"])
def test_the_creation_still_joins_a_copy_of_a_changed_session(http, session, change, way):
    session.patch(**change)
    copy = session.fork() if way == "fork" else Session.restore(http, session.checkpoint())
    again = Session.restore(http, copy.checkpoint())
    for each in (session, copy, again):
        ok(join(http, each.id))


def test_a_fork_is_joined_with_its_own_changes(http, session):
    session.patch(workers={"quorum": 2})
    copy = session.fork(optimizer={"lr": 0.5})
    ok(join(http, copy.id, optimizer=SGD | {"lr": 0.5}))
    refused(join(http, copy.id), 409, "optimizer.lr")


def test_a_fork_is_joined_as_it_began(http, session):
    session.patch(optimizer={"lr": 0.5})
    (copy := session.fork()).patch(optimizer={"lr": 0.7})
    for lr in (0.1, 0.5, 0.7):
        ok(join(http, copy.id, optimizer=SGD | {"lr": lr}))


def test_a_joiner_may_give_each_option_as_it_was_or_as_it_is(http, session):
    session.patch(workers={"count": 2}, optimizer={"lr": 0.5})
    for count in (2, 3):
        for lr in (0.1, 0.5):
            ok(join(http, session.id, workers=SYNC | {"count": count}, optimizer=SGD | {"lr": lr}))
    refused(join(http, session.id, workers=SYNC | {"count": 4}), 409, "was 3", "is 2 now", "not 4")


def test_options_of_two_optimizers_do_not_mix(http, session):
    session.patch(optimizer={"name": "adam", "lr": 0.5})
    ok(join(http, session.id, optimizer={"name": "adam", "lr": 0.5}))
    refused(join(http, session.id, optimizer={"name": "adam", "lr": 0.1}), 409, "optimizer.lr")
    refused(join(http, session.id, optimizer="lion"), 409, "optimizer.name")


def test_the_shown_settings_join_and_create(http, create):
    session = create(**CREATION, groups=[{"match": "w", "momentum": "0.5"}], clip={"norm": 1})
    shown = session.patch(workers={"count": 2}, schedule={"name": "cosine", "total_steps": 9})
    names = ("optimizer", "schedule", "groups", "clip", "accumulate", "reduce", "ema", "workers")
    settings = {name: shown[name] for name in (*names, "wire", "ttl_seconds", "dtype")}
    ok(join(http, session.id, shapes=shown["layout"], **settings))
    made = ok(join(http, new_id(), shapes=shown["layout"], **settings), 201).json()
    assert made.items() >= settings.items()


@pytest.mark.parametrize(
    ("settings", "last"),
    [
        ({}, {"loss": 2}),
        ({}, {"loss": 2, "weight": 0}),
        ({"accumulate": 2}, {"loss": 2}),
        ({"schedule": {"name": "hunt", "probe_steps": 3}}, {"loss": 2}),
    ],
    ids=["updated", "dropped", "gathered", "restarted"],
)
def test_the_list_agrees_with_the_session(http, create, settings, last):
    session = create(ONE, id=f"{new_id()}b", **settings)
    for fields in ({"loss": 1}, {"loss": 1}, last):
        session.step(ONE, **fields)
    page = ok(http.get("/v1/sessions", params={"after": session.id[:-1], "limit": 1})).json()
    shown = session.show()
    assert page["sessions"] == [
        {name: shown[name] for name in page["sessions"][0]} | {"optimizer": "adam"}
    ]

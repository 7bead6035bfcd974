"""Sessions that no caller can reach any more, as an operator deals with them."""

import json

import numpy as np
import pytest

from gradwire import Client, NotFound
from tests.admin.team import TOKENS
from tests.cli.conftest import gradwire  # noqa: F401 (a fixture)
from tests.cli.terminal import Terminal
from tests.operations.tools import connect
from tests.service.calls import SGD, ok, refused
from tests.support.redis_servers import RedisServer
from tests.support.service import Service

pytestmark = pytest.mark.slow

ONES = np.ones(3)


@pytest.fixture
def service(team):
    return team.replicas[0]


@pytest.fixture
def admin(gradwire, monkeypatch):  # noqa: F811
    monkeypatch.setenv("GRADWIRE_TOKEN", "secret-of-ops")
    return gradwire


def create(team, *names):
    for owner, id in (name.split("/") for name in names):
        team.create(owner, id, {"w": ONES})


def rows(outcome):
    assert outcome.code == 0, outcome.err
    return [line.split()[:2] for line in outcome.out.splitlines()]


def test_tokens_are_turned_on_and_later_a_name_is_removed(admin, monkeypatch, tmp_path):
    def restart(tokens):
        own.env.pop("GRADWIRE_TOKENS", None)
        own.env |= {"GRADWIRE_TOKENS": tokens} if tokens else {}
        own.restart()

    with Service("--max-sessions", "3") as own, connect(own) as nobody:
        monkeypatch.setenv("GRADWIRE_URL", own.url)
        with Client(own.url) as client:
            for id, shards in (("a", 1), ("b", 2), ("junk", 1)):
                params = np.zeros(100_000)
                client.create(params, id=id, optimizer=SGD, shards=shards).update(
                    params, params + 1
                )
        assert rows(admin("list", "--all"))[1:] == [["-", "a"], ["-", "b"], ["-", "junk"]]

        restart(TOKENS)
        assert admin("list").out == ""
        assert rows(admin("list", "--all", "junk")) == [["OWNER", "SESSION"], ["-", "junk"]]
        assert json.loads(admin("show", "junk", "--owner", "-", "--json").out)["step"] == 1
        assert admin("export", "junk", "--owner", "-").out == "junk.safetensors\n"
        moved = admin("reassign", "a", "--owner", "-", "--to", "speech", "--as", "mine")
        assert moved.out == "Moved a to speech as mine\n"
        assert admin("delete", "junk", "--owner", "-").out == "Deleted junk\n"
        assert admin("reassign", "--all", "--owner", "-", "--to", "vision").code == 0

        restart(TOKENS.replace("vision:secret-of-vision,", ""))
        assert rows(admin("list", "--all"))[1:] == [["speech", "mine"], ["vision", "b"]]
        moved = admin("reassign", "--all", "--owner", "vision", "--to", "speech", "--json")
        assert json.loads(moved.out) == {"reassigned": ["b"]}
        with Client(own.url, "secret-of-speech") as client:
            for id in ("mine", "b"):
                (session := client.session(id)).load(params)
                session.update(params, np.ones(100_000))
                assert set(params) == {-0.2}
            assert client.restore(tmp_path / "junk.safetensors").next_step == 1

        restart(None)
        refused(nobody.get("/v1/admin/sessions"), 403, "has no tokens", "name:secret admin")
        refused(nobody.post("/v1/sessions/a/reassign", json={"owner": "-"}), 403, "admin")


def test_the_others_move_though_one_is_refused_and_a_rerun_does_no_harm(admin, team):
    create(team, "gone/a", "gone/b", "gone/c", "speech/b")
    outcome = admin("reassign", "--all", "--owner", "gone", "--to", "speech")
    assert (outcome.code, outcome.out) == (4, "Moved a to speech\nMoved c to speech\n")
    assert "gradwire: b: The new owner has" in outcome.err and "1 of 3" in outcome.err
    assert admin("reassign", "a", "--owner", "gone", "--to", "speech").code == 0
    assert admin("reassign", "typo", "--owner", "gone", "--to", "speech").code == 3
    assert team.names() == ["gone/b", "speech/a", "speech/b", "speech/c"]


def test_a_full_store_stops_only_the_sessions_that_do_not_fit_twice(admin):
    with (
        RedisServer("--maxmemory", "36mb") as redis,
        Service(redis=redis.url, env={"GRADWIRE_TOKENS": TOKENS}) as own,
        connect(own, "secret-of-ops") as ops,
    ):
        for id, size in (("a", 300_000), ("b", 3)):
            body = {"id": id, "shapes": {"w": [size]}, "dtype": "float64"}
            ok(ops.post("/v1/sessions", json=body), 201)
        outcome = admin("reassign", "--all", "--owner", "ops", "--to", "speech", "--url", own.url)
        assert (outcome.code, outcome.out) == (6, "Moved b to speech\n")
        assert rows(admin("list", "--all", "--url", own.url))[1:] == [["ops", "a"], ["speech", "b"]]


def test_all_of_a_name_are_deleted_even_if_they_cannot_be_loaded(admin, team):
    create(team, "gone/a", "gone/b", "gone/c", "ops/a")
    for id in "ab":
        team.redis.client().hdel(f"gradwire:{{gone:{id}}}", "snapshot")
    assert admin("show", "a", "--owner", "gone").code == 4
    assert admin("delete", "a", "--owner", "gone").code == 0
    outcome = admin("delete", "--all", "--owner", "gone", "--yes", "--json")
    assert (json.loads(outcome.out), team.names()) == ({"deleted": ["b", "c"]}, ["ops/a"])
    assert "no sessions" in admin("delete", "--all", "--owner", "gone", "--yes").err


def test_a_session_made_again_while_the_question_waits_is_spared(team, service):
    create(team, "vision/run")
    variables = {"GRADWIRE_URL": service.url, "GRADWIRE_TOKEN": "secret-of-ops"}
    with Terminal("delete", "--all", "--owner", "vision", **variables) as terminal:
        terminal.expect("Delete run of vision for good")
        ok(team.http("vision").delete("/v1/sessions/run"), 204)
        create(team, "vision/run")
        terminal.type("y\n")
        assert terminal.exit_code() == 0
    assert team.names() == ["vision/run"]


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (["delete", "--all", "--yes"], 2, "--owner NAME"),
        (["delete", "--all", "--owner", "ops"], 2, "needs --yes"),
        (["delete", "a", "--all", "--owner", "ops", "--yes"], 2, "or else --all"),
        (["delete", "--yes"], 2, "or else --all"),
        (["delete", "a", "--owner", ""], 2, "not a name"),
        (["delete", "a", "--owner", "vision/.."], 2, "not a name"),
        (["delete", "a", "--owner", "ops", "--token", "secret-of-vision"], 5, "admin"),
        (["reassign", "--all", "--owner", "ops", "--to", "vision", "--as", "b"], 2, "exactly one"),
        (["reassign", "a", "--to", "vison"], 1, "did you mean 'vision'"),
        (["reassign", "--all", "--owner", "visoin", "--to", "ops"], 0, "did you mean 'vision'"),
        (["delete", "--all", "--owner", "visoin", "--yes"], 0, "did you mean 'vision'"),
        (["list", "--owner", "visoin"], 0, "did you mean 'vision'"),
        (["list", "--owner", "vision"], 0, "vision has no sessions.\n"),
        (["list", "--owner", "vision", "--token", "secret-of-vision"], 0, "has no sessions.\n"),
        (["list", "--all", "--token", "secret-of-vision"], 5, "admin"),
    ],
)
def test_a_doubtful_command_changes_nothing(admin, team, arguments, code, cause):
    create(team, "ops/a")
    outcome = admin(*arguments)
    assert (outcome.code, cause in outcome.err) == (code, True), outcome.err
    assert team.names() == ["ops/a"]


def test_the_owner_goes_on_each_url_in_place_of_any_other(admin, team):
    create(team, "vision/a", "speech/b")
    first, second = (replica.url for replica in team.replicas)
    urls = f"{first}/owners/speech/, {second}/v1"
    assert rows(admin("list", "--owner", "vision", "--url", urls))[1][0] == "a"
    assert rows(admin("list", "--all", "--owner", "speech"))[1:] == [["speech", "b"]]
    with Client(f"{first}/owners/vision", "secret-of-ops") as client, pytest.raises(NotFound):
        client.session("b")


def test_a_name_without_a_token_gets_no_new_session_but_keeps_its_own(admin, team):
    create(team, "gone/a")
    made = team.admin("visoin").post("/v1/sessions", json={"id": "a", "params": {"w": [1]}})
    refused(made, 422, "did you mean 'vision'")
    assert admin("export", "a", "--owner", "gone").code == 0
    for flags in ([], ["--replace"]):
        outcome = admin("import", "a.safetensors", "--owner", "visoin", *flags)
        assert (outcome.code, "did you mean 'vision'" in outcome.err) == (1, True), outcome.err
    assert admin("import", "a.safetensors", "--owner", "gone", "--replace").code == 0
    ok(team.admin("gone").post("/v1/sessions", json={"id": "a", "params": {"w": [1.0] * 3}}))
    assert team.names() == ["gone/a"]

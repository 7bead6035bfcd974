"""The names, session tokens and backup that a release stored still mean what they meant."""

import json
import zipfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from gradwire import Client, Forbidden, Unauthorized
from tests.stored.command import command
from tests.stored.runs import PLUGIN, WITH_A_TEAM, send
from tests.stored.team import ADMIN, SECRETS, STEPS, VARIABLES
from tests.stored.test_releases import assert_goes_on, redis_from
from tests.support.service import Service

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize(
        "release",
        [Path(__file__).parent / name for name in sorted(WITH_A_TEAM)],
        ids=lambda r: r.name,
    ),
]


def assert_each_name_has_its_own(url):
    for name, steps in STEPS.items():
        with Client(url, SECRETS[name]) as client:
            assert [(each["id"], each["step"]) for each in client.sessions()] == [("ours", steps)]
            assert len(client.session("ours").history()) == steps


def assert_refused(url, token):
    with Client(url, token) as client, pytest.raises(Unauthorized):
        client.session("ours")


@pytest.mark.parametrize("kind", ["redis", "sqlite"])
def test_names_and_session_tokens_still_hold(release, kind, tmp_path):
    tokens = json.loads((release / "tokens.json").read_text())[kind]
    with ExitStack() as stack:
        if kind == "redis":
            store = {"redis": stack.enter_context(redis_from(release)).url}
        else:
            zipfile.ZipFile(release / "sqlite.zip").extractall(tmp_path)
            store = {"data": tmp_path}
        url = stack.enter_context(Service(*PLUGIN, env=VARIABLES, **store)).url
        assert_each_name_has_its_own(url)
        with Client(url, tokens["worker"]) as worker, Client(url, tokens["viewer"]) as viewer:
            send(worker, "async", 0, "a", id="ours")
            for client, name in ((worker, "b"), (viewer, "a")):
                with pytest.raises(Forbidden):
                    send(client, "async", 0, name, id="ours")
            assert viewer.session("ours").info()["step"] == STEPS["vision"] + 1
        assert_refused(url, tokens["revoked"])
        assert_refused(url, tokens["expired"])


def test_the_backup_goes_on_without_the_session_tokens(release, monkeypatch):
    monkeypatch.setenv("GRADWIRE_TOKEN", ADMIN)
    with Service(*PLUGIN, env=VARIABLES) as service:
        assert command("restore", release / "backup.zip", "--url", service.url)[0] == 0
        assert_each_name_has_its_own(service.url)
        assert_goes_on(f"{service.url}/owners/-", release)
        for token in json.loads((release / "tokens.json").read_text())["redis"].values():
            assert_refused(service.url, token)

"""Help, version, start-up, and how failures reach the user."""

import json
import subprocess
import sys

import pytest

from gradwire import Client, __version__
from tests.cli.terminal import COMMAND
from tests.support.ports import free_port
from tests.support.proxy import Proxy, answer
from tests.support.server import clean_environment
from tests.support.service import Service

CLIENT_COMMANDS = ["list", "show", "watch", "history", "fork", "export", "import", "delete"]


def test_help_names_every_command_and_the_exit_codes(gradwire):
    outcome = gradwire("--help")
    assert outcome.code == 0
    for word in ["serve", "demo", *CLIENT_COMMANDS, "3 no such session"]:
        assert word in outcome.out


@pytest.mark.parametrize("command", CLIENT_COMMANDS)
def test_each_command_explains_json_and_the_connection(gradwire, command):
    outcome = gradwire(command, "-h")
    assert outcome.code == 0
    for word in ["--json", "GRADWIRE_URL", "GRADWIRE_TOKEN"]:
        assert word in outcome.out


def test_version(gradwire):
    outcome = gradwire("--version")
    assert (outcome.code, outcome.out) == (0, f"gradwire {__version__}\n")


def test_starting_imports_no_server_library():
    heavy = {"fastapi", "numba", "pydantic", "redis", "uvicorn"}
    script = f"import sys, gradwire_service.cli; print(sorted({heavy} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


@pytest.mark.parametrize("arguments", [["lsit"], ["show"], ["list", "--jsno"]])
def test_wrong_usage_exits_with_2(gradwire, arguments):
    outcome = gradwire(*arguments)
    assert (outcome.code, outcome.out) == (2, "")
    assert "Usage" in outcome.err


@pytest.mark.parametrize("command", ["show", "watch", "history", "fork", "export", "delete"])
def test_an_unknown_session_is_one_line_and_exits_with_3(gradwire, command):
    outcome = gradwire(command, "never-made")
    assert (outcome.code, outcome.out) == (3, "")
    (line,) = outcome.err.splitlines()
    assert line.startswith("gradwire: ") and "never-made" in line


@pytest.mark.parametrize(("status", "code"), [(404, 1), (409, 1), (401, 5), (502, 6), (504, 6)])
def test_a_proxys_answer_is_not_taken_for_the_services(gradwire, service, status, code):
    with Proxy(service.port) as proxy:
        proxy.once(answer(status, headers={"Retry-After": "600"}))
        assert gradwire("show", "any", "--url", proxy.url).code == code


def test_a_bad_url_exits_with_1(gradwire):
    outcome = gradwire("list", "--url", "ftp://127.0.0.1")
    assert outcome.code == 1
    assert "http or https" in outcome.err


@pytest.mark.slow
def test_no_service_exits_with_6_and_says_how_to_start_one(gradwire):
    url = f"http://127.0.0.1:{free_port()}"
    outcome = gradwire("list", "--url", url)
    assert (outcome.code, outcome.out) == (6, "")
    (line,) = outcome.err.splitlines()
    assert url in line and "gradwire serve" in line


@pytest.mark.slow
def test_tokens(gradwire, monkeypatch):
    ann, bob = "ann-0123456789abcdef", "bob-0123456789abcdef"
    with Service(env={"GRADWIRE_TOKENS": f"ann:{ann},bob:{bob}"}) as service:
        with Client(service.url, ann) as client:
            client.create(shapes={"w": 2}, id="hers")
        monkeypatch.setenv("GRADWIRE_URL", service.url)
        assert gradwire("list").code == 5
        refused = gradwire("list", "--token", "mistyped")
        assert refused.code == 5 and "mistyped" not in refused.err

        monkeypatch.setenv("GRADWIRE_TOKEN", ann)
        assert [s["id"] for s in json.loads(gradwire("list", "--json").out)] == ["hers"]
        assert ann not in gradwire("list", "--help").out

        empty = gradwire("list", "--token", bob)
        assert (empty.code, empty.out) == (0, "")
        assert f"gradwire demo --url {service.url}" in empty.err
        assert json.loads(gradwire("list", "--token", bob, "--json").out) == []


def test_a_name_that_the_output_cannot_encode_is_escaped(service, client, new_id):
    session = client.create({"权重": [1.0]}, id=new_id())
    shown = subprocess.check_output(
        [*COMMAND, "show", session.id, "--url", service.url],
        env=clean_environment(PYTHONIOENCODING="cp1252"),
    )
    assert rb"\u6743\u91cd" in shown

"""Logs are lines of JSON that tie a request to its reply, and hold nothing private."""

import re
from datetime import datetime
from urllib.parse import quote

import pytest

from tests.operations.tools import STEP, connect, create, read_log
from tests.support.redis_servers import wait_until
from tests.support.service import Service


@pytest.fixture(scope="module")
def verbose(redis):
    with Service(redis=redis.url, env={"GRADWIRE_LOG_LEVEL": "DEBUG"}) as service:
        yield service


@pytest.fixture
def http(verbose):
    with connect(verbose) as http:
        yield http


def lines_for(service, reply):
    request_id = reply.headers["X-Request-Id"]
    return [line for line in read_log(service) if line.get("request_id") == request_id]


def line_for(service, reply):
    wait_until(lambda: lines_for(service, reply), "the request is logged")
    (line,) = lines_for(service, reply)
    return line


def test_a_line_describes_its_request(verbose, http):
    line = line_for(verbose, http.delete("/v1/sessions/logs-absent"))
    assert datetime.fromisoformat(line.pop("time")).utcoffset().total_seconds() == 0
    assert line.pop("ms") > 0
    assert re.fullmatch("[0-9a-f]{16}", line.pop("request_id"))
    assert line == {
        "level": "info",
        "message": "request",
        "status": 404,
        "problem": "not-found",
        "method": "DELETE",
        "path": "/v1/sessions/logs-absent",
    }


@pytest.mark.parametrize(("given", "kept"), [("job-7.a", True), ('a"b', False), ("a" * 65, False)])
def test_a_callers_own_id_is_kept_if_it_is_plain(verbose, http, given, kept):
    reply = http.get("/v1/sessions", headers={"X-Request-Id": given})
    assert (line_for(verbose, reply)["request_id"] == given) == kept


def test_by_default_changes_are_logged_and_steps_are_not(service):
    with connect(service) as http:
        path = create(http)
        step = http.post(f"{path}/step", json=STEP)
        assert line_for(service, http.delete(path))["status"] == 204
    assert lines_for(service, step) == []


def test_no_value_of_a_tensor_is_logged(verbose, http):
    path = create(http, params={"w": [0.918273645, 2]})
    for values in ([0.918273645, 1], [0.918273645], ["0.918273645", 1]):
        line_for(verbose, http.post(f"{path}/step", json={"grads": {"w": values}}))
    line_for(verbose, http.post(f"{path}/step", content="[0.918273645"))
    line_for(verbose, http.get(f"{path}/params"))
    assert "918273645" not in verbose.log


def test_a_callers_text_stays_text(verbose, http):
    text = '"}\n{"level":"error"}\r\x1b[2J\u2028%s%(x)s'
    assert line_for(verbose, http.get("/" + quote(text)))["path"] == "/" + text

    path = create(http, workers={"mode": "ssp", "count": 2, "max_lead": 1, "timeout_seconds": 60})
    assert line_for(verbose, http.delete(f"{path}/workers/{quote(text)}"))["path"].endswith(text)
    assert re.fullmatch(r"[ -~\n]*", verbose.log)
    assert "error" not in {line["level"] for line in read_log(verbose)}

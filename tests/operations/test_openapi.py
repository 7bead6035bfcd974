"""The OpenAPI document is valid, and no request made from it gets a reply that it leaves out.

For a longer search: FUZZ_EXAMPLES=300 FUZZ_SEED=2 pytest tests/operations/test_openapi.py
"""

import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import jsonschema
import pytest
import schemathesis

from tests.operations import samples
from tests.operations.tools import connect, create, read_log
from tests.support.service import Service

pytestmark = pytest.mark.slow

STEERING = Path(__file__).with_name("steering.py")
CHECKS = (
    "not_a_server_error,status_code_conformance,content_type_conformance,"
    "response_headers_conformance,response_schema_conformance,unsupported_method"
)


@pytest.fixture(scope="module")
def document(http):
    return http.get("/openapi.json").json()


def fits(document, schema, value):
    jsonschema.validate(value, schema | {"components": document["components"]})


def test_the_document_is_valid_and_its_examples_fit_their_schemas(document):
    schemathesis.openapi.from_dict(document).validate()
    models = document["components"]["schemas"].values()
    examples = [(model, example) for model in models for example in model.get("examples", [])]
    assert len(examples) > 5
    for model, example in examples:
        fits(document, model, example)


def test_406_and_412_are_listed_exactly_where_they_occur(document, http):
    headers = {"406": {"Accept": "*/*;q=0"}, "412": {"If-Match": '"a"'}}
    for route, operations in document["paths"].items():
        for (method, operation), status in product(operations.items(), headers):
            id = create(http).rpartition("/")[2]
            path = route.format(id=id, worker="a", upload="a", index=0, shard=0, token="a")
            reply = http.request(method, path, headers=headers[status])
            occurs = reply.status_code == int(status)
            assert (status in operation["responses"]) == occurs, (method, route, status)


@pytest.mark.parametrize("settings", samples.SETTINGS)
def test_a_real_run_is_as_documented_in_both_directions(document, http, settings):
    def call(method, route, body=None):
        operation = document["paths"][f"/v1/sessions{route}"][method]
        if body:
            fits(document, operation["requestBody"]["content"]["application/json"]["schema"], body)
        reply = http.request(method, f"/v1/sessions{route}".format(id=id), json=body)
        described = operation["responses"][str(reply.raise_for_status().status_code)]
        fits(document, described["content"]["application/json"]["schema"], reply.json())
        return reply.json()

    id = None
    id = call("post", "", {"params": samples.PARAMS, **settings})["id"]
    for step in range(2):
        call("post", "/{id}/step", {"step": step, **samples.STEP})
    call("post", "/{id}/metric", {"value": 1})
    call("patch", "/{id}", {"optimizer": {"lr": 0.5}})
    call("put", "/{id}/params", call("get", "/{id}/params"))
    call("post", "/{id}/fork", {"ema": 0.5})
    for route in ("", "/{id}", "/{id}/history"):
        call("get", route)


def test_the_list_of_all_owners_is_as_documented(document, own_redis):
    described = document["paths"]["/v1/admin/sessions"]["get"]["responses"]["200"]
    with Service(redis=own_redis.url) as service, connect(service) as http:
        for id in "ab":
            create(http, id=id)
        own_redis.client().hset("gradwire:{:a}", "summary", "damaged")
        page = http.get("/v1/admin/sessions").json()
    assert len(page["sessions"]) == 2
    fits(document, described["content"]["application/json"]["schema"], page)


@pytest.mark.timeout(3600)
def test_schemathesis_finds_no_failure_and_no_undocumented_reply(own_redis, tmp_path):
    env = {"GRADWIRE_TOKENS": "ops:secret-of-ops admin, vision:secret-of-vision"}
    with Service("--max-parameters", "100000", redis=own_redis.url, env=env) as service:
        with connect(service, "secret-of-ops") as http:
            for id in ("live", "moving"):
                create(http, id=id)
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{service.url}/openapi.json"]
        command += ["--checks", CHECKS, "--phases", "examples,fuzzing", "--no-shrink"]
        command += ["--max-examples", os.environ.get("FUZZ_EXAMPLES", "20")]
        command += ["--seed", os.environ.get("FUZZ_SEED", "1"), "--suppress-health-check", "all"]
        command += ["--request-timeout", "120", "--header", "Authorization: Bearer secret-of-ops"]
        env = os.environ | {"SCHEMATHESIS_HOOKS": str(STEERING), "no_proxy": "*"}
        ran = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        log = read_log(service)
    print(ran.stdout, ran.stderr)
    assert [line for line in log if line["level"] == "error"] == []
    assert ran.returncode == 0
    assert sum(line.get("status") == 200 for line in log) > 10
    assert any(line.get("status") == 200 and "/reassign" in line["path"] for line in log)

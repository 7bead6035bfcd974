"""The published test vectors, replayed as docs/languages.md says."""

import json

import pytest

from tests.support.programs import ROOT

CONVERSATIONS = json.loads((ROOT / "docs" / "test-vectors.json").read_text())


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_the_service_answers_as_published(http, name):
    for exchange in CONVERSATIONS[name]:
        request, expected = exchange["request"], exchange["reply"]
        reply = http.request(
            request["method"],
            request["path"],
            headers=request.get("headers"),
            json=request.get("json"),
            content=bytes.fromhex(request["hex"]) if "hex" in request else None,
        )
        found = {"status": reply.status_code}
        if "headers" in expected:
            found["headers"] = {name: reply.headers.get(name) for name in expected["headers"]}
        if "json" in expected:
            found["json"] = {key: reply.json().get(key) for key in expected["json"]}
        if "hex" in expected:
            found["hex"] = reply.content.hex()
        assert found == expected, exchange["about"]

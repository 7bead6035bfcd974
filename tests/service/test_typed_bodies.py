"""Bodies as editors save them and shells pass them on give the clean result, or name the cause."""

import json

import pytest

from tests.service.calls import Session, ok, refused

PLAIN = {"name": "sgd", "lr": 1}
SAVED = {
    "UTF-8": lambda text: text.encode(),
    "Notepad's UTF-8": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell's >": lambda text: (text + "\n").replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-le"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "carriage returns and tabs": lambda text: text.replace("\n", "\r\t").encode(),
    "blank lines around": lambda text: f"\n\n  {text}\n\n".encode(),
    "escaped": lambda text: json.dumps(json.loads(text)).encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_every_route_reads_a_saved_file(http, form):
    def saved(**body):
        return SAVED[form](json.dumps(body, indent=2, ensure_ascii=False))

    name = "poids é 重"
    created = http.post("/v1/sessions", content=saved(params={name: [0]}, optimizer=PLAIN))
    session = Session(http, ok(created, 201).json())
    ok(session.request("PATCH", content=saved(optimizer={"lr": 0.5})))
    ok(session.request("PUT", "/params", content=saved(params={name: [3]})))
    ok(session.request("POST", "/step", content=saved(grads={name: [2]})))
    ok(session.request("POST", "/metric", content=saved(value=0.25)))
    fork = Session(http, ok(session.request("POST", "/fork", content=saved(ema=0.5)), 201).json())
    assert (fork.params(), fork.history()[0]["metric"], fork.created["ema"]) == (
        {name: [2]},
        0.25,
        0.5,
    )


@pytest.mark.parametrize(
    "kind",
    [
        None,
        "application/x-www-form-urlencoded",
        "text/plain;charset=UTF-8",
        "Application/JSON; charset=utf-8",
    ],
)
def test_json_under_the_content_type_that_a_tool_picks(create, kind):
    session, headers = (
        create({"a+b%20": [0]}, optimizer=PLAIN),
        {"content-type": kind} if kind else {},
    )
    response = session.request(
        "POST", "/step", content='{"grads":{"a+b%20":[1e+0]}}', headers=headers
    )
    assert ok(response).json()["deltas"] == {"a+b%20": [-1]}


def test_every_spelling_of_a_json_number(create):
    spellings = ["250", "250.0", "2.5e2", "2.5E+02", "25000e-2", "250." + "0" * 40]
    body = f'{{"step":0.0,"grads":{{"w":[{",".join(spellings)},1{"0" * 30},1e-400]}}}}'
    response = create(shapes={"w": [8]}, optimizer=PLAIN).request("POST", "/step", content=body)
    assert ok(response).json()["deltas"] == {"w": [-250] * 6 + [-1e30, 0]}


@pytest.mark.parametrize(
    ("body", "mention"),
    [
        pytest.param("'{grads:{w:[1]}}'", "cmd", id="single quotes in cmd"),
        pytest.param("{grads:{w:[1]}}", "double quotes", id="PowerShell drops the quotes"),
        pytest.param(r"{\"grads\":{\"w\":[1]}}", "quotes", id="cmd's escapes in sh"),
        pytest.param("{'grads': {'w': [1]}}", "double quotes", id="str of a dict"),
        pytest.param("{“grads”:{“w”:[1]}}", "curly quotes", id="word processor"),
        pytest.param('"{\\"grads\\":{\\"w\\":[1]}}"', "encoded twice", id="dumps twice"),
        pytest.param('[{"grads":{"w":[1]}}]', "object", id="data frame"),
        pytest.param('{"grads":{"w":[1],}}', "trailing comma", id="trailing comma"),
        pytest.param('{"grads":{"w":[1],"w":[2]}}', '"w"', id="a key twice"),
        pytest.param('{"grads":{"é":[1]}}'.encode("cp1252"), "UTF-8", id="Windows code page"),
        pytest.param('{\n"grads":{"w":[1]}\n"step":0}', "line 3", id="missing comma"),
        pytest.param('{"grads":{"w":[.5]}}', ".5", id="no leading zero"),
        pytest.param('{"grads":{"w":[nan]}}', "nan", id="C's printf"),
        pytest.param('{"grads":{"w":[1]},"loss":None}', "None", id="Python's null"),
        pytest.param("body.json", "body.json", id="curl without the @"),
        pytest.param("System.Collections.Hashtable", "System.Collections", id="no ConvertTo-Json"),
    ],
)
def test_text_that_is_not_json_is_told_why(create, body, mention):
    session = create({"w": [1]})
    with session.unchanged():
        refused(session.request("POST", "/step", content=body), 400, mention, code="bad-request")


def test_a_decimal_comma_is_never_read_as_another_number(create):
    session = create({"w": [1]})
    with session.unchanged():
        refused(
            session.request("POST", "/step", content='{"grads":{"w":[0,5]}}'), 422, "'w'", "[2]"
        )
        refused(session.request("PATCH", json={"optimizer": {"lr": "0,5"}}), 422, "lr", "'0,5'")

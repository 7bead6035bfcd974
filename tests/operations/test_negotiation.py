"""Accept, as RFC 9110 reads it."""

import pytest

from gradwire.protocol.media import JSON, RAW, SAFETENSORS
from gradwire_service.api.negotiation import NotAcceptable, choose_encoding
from tests.operations.tools import STEP, create, problem

JAVAS = "text/html, image/gif, image/jpeg, *; q=.2, */*; q=.2"


@pytest.mark.parametrize(
    ("accept", "default", "chosen"),
    [
        *((accept, RAW, RAW) for accept in ("", "*/*", "application/*", "text/html", JAVAS)),
        ("Application/JSON", RAW, JSON),
        (f"{JSON}, text/plain, */*", RAW, JSON),
        (f"{JSON}, {RAW}", RAW, RAW),
        (f"{SAFETENSORS}, {JSON}", RAW, SAFETENSORS),
        (f"{JSON};q=0.5, {SAFETENSORS};q=0.75", RAW, SAFETENSORS),
        (f"{JSON};q=0.5,\t{SAFETENSORS}\t;\tQ=1.000", RAW, SAFETENSORS),
        (f"{JSON};q=0.1, */*", RAW, RAW),
        (f"{JSON};q=0.1, */*", JSON, JSON),
        (f"{JSON};q=0.5, application/*;q=0.1, */*", RAW, JSON),
        (f"{JSON};q=0;charset=utf-8", RAW, RAW),
        (f"{JSON};charset=utf-8;q=0, */*", JSON, SAFETENSORS),
        (f"{RAW};q=0.000, application/*", RAW, JSON),
        (f'text/plain;note="a, {JSON};b"', RAW, RAW),
    ],
)
def test_the_choice(accept, default, chosen):
    assert choose_encoding(accept.encode(), default) == chosen


@pytest.mark.parametrize("accept", [f"{JSON};q=0", "*/*;q=0", "application/*;q=0, */*"])
def test_what_is_ruled_out_is_never_chosen(accept):
    with pytest.raises(NotAcceptable):
        choose_encoding(accept.encode(), JSON)


def test_a_step_whose_reply_is_ruled_out_changes_nothing(http):
    path = create(http)
    problem(http.post(f"{path}/step", json=STEP, headers={"Accept": f"{JSON};q=0"}), 406)
    assert http.get(path).json()["step"] == 0

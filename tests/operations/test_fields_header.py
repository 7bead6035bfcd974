"""A binary step's fields may travel in Gradwire-Fields, so that its URL never changes."""

import numpy as np
import pytest

from tests.operations.tools import RAW, create, problem

GRADIENT = np.array([0.5, -0.5]).tobytes()


def step(http, path, query, *fields, **headers):
    lines = [*RAW.items(), *headers.items(), *(("Gradwire-Fields", text) for text in fields)]
    return http.post(f"{path}/step{query}", content=GRADIENT, headers=lines)


def test_the_header_is_read_as_the_query_string_would_be(http):
    path = create(http)
    fields = "step=0&loss=1e+20&optimizer=%7B%22lr%22%3A+2%7D"
    for _ in range(2):
        reply = step(http, path, "?fields=header", fields).raise_for_status()
        assert np.frombuffer(reply.content).tolist() == [-1, 1]
    shown = http.get(path).json()
    assert (shown["step"], shown["loss"]) == (1, 1e20)


@pytest.mark.parametrize(
    ("query", "fields", "status", "cause"),
    [
        ("?fields=header", [], 422, "a proxy has removed it"),
        ("", ["step=0"], 422, "fields=header alone"),
        ("?fields=header&loss=1", ["step=0"], 422, "fields=header alone"),
        ("?fields=header", ["step=0&step=0"], 422, "twice"),
        ("?fields=header", ["step=0&los=1"], 422, "'loss'"),
        ("?fields=header", ["step=0", "loss=1"], 400, "differing Gradwire-Fields"),
    ],
)
def test_a_step_whose_fields_are_in_doubt_is_refused(http, query, fields, status, cause):
    path = create(http)
    assert cause in problem(step(http, path, query, *fields), status)["detail"]
    assert http.get(path).json()["step"] == 0


def test_the_header_lets_no_foreign_page_in(http):
    path = create(http)
    problem(step(http, path, "?fields=header", "step=0", Origin="https://site.example"), 403)
    assert http.get(path).json()["step"] == 0

"""The history's route, asked for CSV."""

import codecs
import csv

import httpx
import numpy as np
import pytest

from gradwire import Client
from tests.support.histories import with_history
from tests.support.service import Service

CSV = {"Accept": "text/csv"}


def long_run(client, steps, **settings):
    empty = client.create([0.0], optimizer="sgd", **settings).checkpoint()
    return client.restore(with_history(empty, -np.arange(1.0, steps + 1)))


def test_it_is_an_attachment_of_the_same_read(client, http):
    session = long_run(client, 3000, tags={"note": "=é"})
    session.metric(0.5, "a,b")
    path = f"/v1/sessions/{session.id}/history"
    reply = http.get(path, params={"first": 2, "points": 10**6}, headers=CSV)
    assert reply.headers["Content-Type"] == "text/csv; charset=utf-8"
    assert reply.headers["Content-Disposition"] == f'attachment; filename="{session.id}.csv"'
    assert reply.content.startswith(codecs.BOM_UTF8)
    rows = list(csv.DictReader(reply.content.decode("utf-8-sig").splitlines()))
    assert [float(row["loss"]) for row in rows] == [*range(-2, -3001, -1)]
    assert (rows[-1]["metrics.a,b"], rows[-1]["tags.note"]) == ("0.5", "'=é")
    assert len(http.get(path, headers=CSV).text.splitlines()) == 1 + len(
        http.get(path).json()["points"]
    )


@pytest.mark.parametrize(
    ("accept", "kind"),
    [
        ("*/*", "application/json"),
        ("text/html, */*;q=0.8", "application/json"),
        ("application/json, text/csv;q=0.5", "application/json"),
        ("text/csv;q=0", "application/json"),
        ("Text/CSV; charset=utf-8, application/json;q=0.9, */*", "text/csv"),
    ],
)
def test_json_stays_the_default(client, http, accept, kind):
    path = f"/v1/sessions/{client.create([0.0]).id}/history"
    assert http.get(path, headers={"Accept": accept}).headers["Content-Type"].startswith(kind)


def test_the_description_offers_it(http):
    route = http.get("/openapi.json").json()["paths"]["/v1/sessions/{id}/history"]["get"]
    assert list(route["responses"]["200"]["content"]) == ["application/json", "text/csv"]


@pytest.mark.slow
def test_a_file_that_outgrows_the_memory_limit_is_refused():
    with (
        Service("--max-in-flight-bytes", "8000000") as service,
        Client(service.url) as client,
        httpx.Client(base_url=service.url, trust_env=False, timeout=60) as http,
    ):
        session = long_run(client, 4000, tags=["x" * 1900])
        path = f"/v1/sessions/{session.id}/history?points=1000000"
        assert http.get(path).status_code == 200
        refusal = http.get(path, headers=CSV)
        assert refusal.status_code == 413 and "memory" in refusal.json()["detail"]
        assert http.get(f"{path}&last=1000", headers=CSV).status_code == 200

"""Without tokens, Host and Origin keep web pages out."""

import pytest

from tests.operations.tools import STEP, connect, create, problem
from tests.support.service import Service

LISTED = "https://lab.example"


@pytest.fixture(scope="module")
def opened(redis):
    flags = ["--allow-anonymous", "--allowed-hosts", "Trainer, box.lan:8000"]
    flags += ["--cors-origins", f"{LISTED}/,http://localhost:3000"]
    with Service(*flags, redis=redis.url) as service, connect(service) as http:
        yield http


@pytest.mark.parametrize(
    "host", ["localhost", "LOCALHOST:8000", "localhost.:1", "127.0.0.1:8000", "[::1]:8000"]
)
def test_this_machines_names_are_answered(http, host):
    assert http.get("/v1/optimizers", headers={"Host": host}).status_code == 200


@pytest.mark.parametrize(
    "host",
    [
        *("site.example", "localhost.site.example", "127.0.0.1.site.example:8000", "notlocalhost"),
        *("localhost@site.example", "localhost:1.site.example", "192.0.2.1", ""),
    ],
)
def test_other_names_are_refused_on_all_but_the_health_routes(http, host):
    for path in ("/", "/v1/sessions", "/metrics"):
        assert "--allowed-hosts" in problem(http.get(path, headers={"Host": host}), 403)["detail"]
    assert http.get("/readyz", headers={"Host": host}).status_code == 200


@pytest.mark.parametrize(
    "page",
    [
        *({"Origin": origin} for origin in (LISTED, "null", "http://127.0.0.1:1", "")),
        *({"Sec-Fetch-Site": site} for site in ("cross-site", "same-site")),
    ],
)
def test_a_foreign_page_can_neither_step_nor_read(http, page):
    path = create(http)
    form = page | {"Content-Type": "text/plain"}  # A browser sends this without asking first.
    for reply in (http.post(f"{path}/step", json=STEP, headers=form), http.get(path, headers=page)):
        assert "GRADWIRE_CORS_ORIGINS" in problem(reply, 403)["detail"]
        assert "Access-Control-Allow-Origin" not in reply.headers
    assert http.get(path).json()["step"] == 0


def test_the_dashboard_may_call_and_any_page_may_link_to_it(http, service):
    own = {"Origin": service.url, "Sec-Fetch-Site": "same-origin"}
    assert http.post(f"{create(http)}/step", json=STEP, headers=own).status_code == 200
    assert http.get("/", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 200


@pytest.mark.parametrize(
    ("host", "status"),
    [("trainer:80", 200), ("box.lan", 200), ("192.0.2.1:8000", 200), ("trainer.example", 403)],
)
def test_an_anonymous_service_answers_to_addresses_and_listed_names(opened, host, status):
    assert opened.get("/v1/optimizers", headers={"Host": host}).status_code == status


def preflight(http, origin):
    asking = {
        "Access-Control-Request-Method": "PATCH",
        "Access-Control-Request-Headers": "content-type,idempotency-key",
    }
    return http.options("/v1/sessions/a", headers={"Origin": origin, **asking})


def test_a_listed_origin_may_call_and_read_the_replys_headers(opened):
    allowed = preflight(opened, LISTED).raise_for_status().headers
    assert "PATCH" in allowed["Access-Control-Allow-Methods"]
    assert "HEAD" in allowed["Access-Control-Allow-Methods"]
    assert "idempotency-key" in allowed["Access-Control-Allow-Headers"]
    assert allowed["Access-Control-Max-Age"] == "7200"

    reply = opened.post(f"{create(opened)}/step", json=STEP, headers={"Origin": LISTED})
    assert reply.raise_for_status().headers["Access-Control-Allow-Origin"] == LISTED
    assert reply.headers["Access-Control-Expose-Headers"] == "*"


def test_a_listed_public_page_may_call_a_private_address(opened):
    asking = {"Access-Control-Request-Method": "GET", "Origin": LISTED}
    asking["Access-Control-Request-Private-Network"] = "true"
    allowed = opened.options("/v1/sessions", headers=asking).raise_for_status().headers
    assert allowed["Access-Control-Allow-Private-Network"] == "true"


@pytest.mark.parametrize("origin", ["http://lab.example", f"{LISTED}:1", f"{LISTED}.site.example"])
def test_an_origin_must_be_listed_exactly(opened, origin):
    assert "Access-Control-Allow-Origin" not in preflight(opened, origin).headers
    problem(opened.get("/v1/sessions", headers={"Origin": origin}), 403)

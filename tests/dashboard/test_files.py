"""How the pages and their files are served."""

import re
import shutil
from importlib.metadata import distribution

import httpx
import pytest

from tests.support.service import Service


@pytest.mark.parametrize("path", ["/", "/docs"])
def test_a_page_has_a_strict_policy_and_all_its_files(http, path):
    page = http.get(path)
    policy = page.headers["content-security-policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
    assert "unsafe" not in policy
    files = re.findall(r'(?:src|href)="(assets/[^"]+)"', page.text)
    assert {http.get(f"/{file}").status_code for file in files} == {200}


def test_a_browser_that_has_a_file_is_not_sent_it_again(http):
    first = http.get("/assets/main.js")
    assert first.headers["content-type"] == "text/javascript; charset=utf-8"
    again = http.get("/assets/main.js", headers={"If-None-Match": first.headers["etag"]})
    assert (again.status_code, again.content) == (304, b"")


@pytest.mark.parametrize("name", ["none.js", "views", "..%2Froutes.py", "..%2Findex.html", "%00"])
def test_only_the_dashboards_own_files_are_served(http, name):
    reply = http.get(f"/assets/{name}")
    assert (reply.status_code, reply.json()["type"]) == (404, "urn:gradwire:not-found")


def test_a_swagger_file_that_is_not_its_makers_is_not_served(tmp_path):
    carrier = distribution("fastapi-offline")
    for folder in {file.parts[0] for file in carrier.files}:
        shutil.copytree(carrier.locate_file(folder), tmp_path / folder)
    with (tmp_path / "fastapi_offline/static/swagger-ui-bundle.js").open("a") as script:
        script.write("// One more line.")

    with Service(env={"PYTHONPATH": str(tmp_path)}) as service:
        changed = httpx.get(f"{service.url}/assets/swagger-ui.js", trust_env=False)
        intact = httpx.get(f"{service.url}/assets/swagger-ui.css", trust_env=False)
    assert (changed.status_code, intact.status_code) == (500, 200)
    assert "does not have swagger-ui-bundle.js as Swagger UI" in changed.json()["detail"]

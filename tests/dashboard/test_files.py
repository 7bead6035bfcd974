"""How the pages and their files are served."""

import re

import pytest


@pytest.mark.parametrize("path", ["/", "/docs"])
def test_a_page_has_a_strict_policy_and_all_its_files(http, path):
    page = http.get(path)
    policy = page.headers["content-security-policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
    assert "unsafe" not in policy
    files = re.findall(r'(?:src|href)="(assets/[^"]+)"', page.text)
    assert {http.get(f"/{file}").status_code for file in files} == {200}


def test_a_browser_that_has_a_file_is_not_sent_it_again(http):
    first = http.get("/assets/uplot.js")
    assert first.headers["content-type"] == "text/javascript; charset=utf-8"
    again = http.get("/assets/uplot.js", headers={"If-None-Match": first.headers["etag"]})
    assert (again.status_code, again.content) == (304, b"")


@pytest.mark.parametrize("name", ["none.js", "views", "..%2Froutes.py", "..%2Findex.html", "%00"])
def test_only_the_dashboards_own_files_are_served(http, name):
    reply = http.get(f"/assets/{name}")
    assert (reply.status_code, reply.json()["type"]) == (404, "urn:gradwire:not-found")

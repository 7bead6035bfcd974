"""The list, comparisons, tokens and outages, on a service where each test has a name of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect
from safetensors.numpy import load_file

from gradwire import Client
from tests.dashboard.helpers import button, chart, eventually, height_at_middle, poll_now, run, step
from tests.support.programs import program
from tests.support.server import clean_environment
from tests.support.service import Service

pytestmark = pytest.mark.slow

SECRETS = [f"secret-0123456789-{number}" for number in range(20)]
unused_secrets = iter(SECRETS)


@pytest.fixture(scope="module")
def guarded():
    tokens = ",".join(f"user{number}:{secret}" for number, secret in enumerate(SECRETS))
    tokens += ",small:secret-of-small max_sessions=1"
    with Service(env={"GRADWIRE_TOKENS": f"{tokens},ops:secret-of-ops admin"}) as service:
        yield service


@pytest.fixture
def secret():
    return next(unused_secrets)


@pytest.fixture
def own(guarded, secret):
    with Client(guarded.url, secret) as client:
        yield client


@pytest.fixture
def visit(page, guarded, secret):
    def visit(address=""):
        page.goto(f"{guarded.url}/{address}")
        page.get_by_label("Token").fill(secret)
        page.keyboard.press("Enter")

    return visit


def names(page):
    return page.locator("tbody a")


def test_it_asks_for_a_token_and_keeps_it_for_the_tab(page, guarded, own, secret):
    run(own, "mine", [1])
    addresses = []
    page.on("request", lambda request: addresses.append(request.url))
    page.goto(f"{guarded.url}/#session=mine")
    expect(page.get_by_label("Token")).to_be_focused()
    page.keyboard.type("mistyped\n")
    expect(page.get_by_role("main").get_by_role("alert")).to_contain_text("does not know")
    page.get_by_label("Token").fill(secret)
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text("mine")

    page.reload()
    with page.expect_download() as download:
        button(page, "Checkpoint").click()
    assert load_file(download.value.path())["params/w"].tolist() == [-1.5, -2]
    assert not [address for address in addresses if secret in address]

    button(page, "Sign out").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Sign in")
    assert secret not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")


def test_a_viewers_token_shows_its_one_session_until_it_is_revoked(page, guarded, own):
    run(own, "other", [1])
    session, main = run(own, "shared", [3, 2]), page.get_by_role("main")
    viewer, worker = (session.create_token(role)["token"] for role in ("viewer", "worker"))
    page.goto(f"{guarded.url}/#session=other")
    page.get_by_label("Token").fill(worker)
    page.keyboard.press("Enter")
    expect(main.get_by_role("alert")).to_contain_text("Ask its owner for a viewer's")

    statuses = set()
    page.on("response", lambda response: statuses.add(response.status))
    page.get_by_label("Token").fill(f" {viewer} ")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text("shared")
    expect(chart(page, "Loss")).to_be_visible()
    expect(main.locator(".heading .actions button")).to_have_text(["CSV"])
    expect(page.get_by_role("link", name="Sessions")).to_be_hidden()
    for address in ("", "compare=shared,other"):
        page.evaluate("address => location.hash = address", address)
        expect(page).to_have_url(f"{guarded.url}/#session=shared")
    with page.expect_download() as download:
        button(page, "CSV").click()
    assert len(Path(download.value.path()).read_text().splitlines()) == 3
    assert not statuses & {401, 403}

    session.revoke_token(viewer)
    expect(main).to_contain_text("expired or was revoked")
    assert viewer not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")


@pytest.mark.parametrize("secret", ["secret-of-small"])
def test_a_fork_past_a_quota_says_whose_limit_that_is(page, visit, own):
    run(own, "only", [1])
    visit("#session=only")
    button(page, "Fork").click()
    button(page.get_by_role("dialog"), "Fork").click()
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("its quota allows")


def test_an_admin_sees_and_deletes_a_names_sessions_under_its_prefix(page, guarded, own, secret):
    run(own, "theirs", [1])
    address = f"{guarded.url}/owners/user{SECRETS.index(secret)}/"
    page.goto(address)
    with Client(guarded.url, "secret-of-ops") as admin:
        viewer = admin.create(np.zeros(1)).create_token("viewer")["token"]
    for stranger in ("secret-of-small", viewer):
        page.get_by_label("Token").fill(stranger)
        page.keyboard.press("Enter")
        expect(page.get_by_role("main").get_by_role("alert")).to_contain_text("out of the address")
        page.reload()
    page.get_by_label("Token").fill("secret-of-ops")
    page.keyboard.press("Enter")
    names(page).get_by_text("theirs").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("theirs")
    button(page, "Delete").click()
    button(page.get_by_role("dialog"), "Delete").click()
    expect(page.get_by_role("heading", name="No sessions yet")).to_be_visible()
    assert own.sessions() == []
    expect(page.locator("pre").first).to_have_text(f"gradwire demo --url {address[:-1]}")


def test_the_lines_to_paste_work_as_shown(page, visit, secret):
    visit()
    expect(page.get_by_role("heading", name="No sessions yet")).to_be_visible()
    demo, curl, python = page.locator("pre").all_inner_texts()
    assert secret not in demo + curl + python
    folders = [str(Path(path).parent) for path in (sys.executable, program("curl"))]
    path = os.pathsep.join([*folders, os.environ["PATH"]])
    environment = clean_environment(GRADWIRE_TOKEN=secret, PATH=path, no_proxy="127.0.0.1")
    subprocess.run(["sh", "-ec", f"{demo} --steps 7\n{curl}"], env=environment, check=True)
    subprocess.run([sys.executable, "-c", python], env=environment, check=True)
    expect(page.locator("[data-label=Step]")).to_have_text(["200", "1", "7"])
    expect(page.get_by_role("heading", name="No sessions yet")).to_be_hidden()


def test_a_row_shows_a_session_as_it_runs(page, visit, own):
    own.create(shapes={"w": (1000, 1234)}, id="large", optimizer="lion", dtype="float32")
    session = run(own, "small", [])
    visit()
    large, small = (page.get_by_role("row", name=id) for id in ("large", "small"))
    expect(large).to_contain_text("lion1.23M0")

    def runs():
        step(session, 0.25)
        poll_now(page)
        return re.search(r"\s0\.25\s+[\d.,]+\s+running", small.inner_text())

    eventually(page, runs)
    expect(small.locator("[data-label=Step]")).to_have_text(str(session.next_step))


def test_sorting_and_filtering(page, visit, own):
    for id, losses in {"run-9": [2], "run-10": [], "other": [1]}.items():
        run(own, id, losses)
    visit()
    expect(names(page)).to_have_text(["other", "run-10", "run-9"])
    button(page, "Session").click()
    expect(names(page)).to_have_text(["other", "run-9", "run-10"])
    button(page, "Loss").dblclick()
    expect(names(page)).to_have_text(["run-9", "other", "run-10"])
    page.get_by_label("Filter").fill("RUN")
    expect(names(page)).to_have_text(["run-9", "run-10"])


def test_more_sessions_than_are_loaded_at_first(page, visit, own):
    for number in range(503):
        own.create(shapes={"w": 1}, id=f"s{number:03}")
    visit()
    expect(page.get_by_text("The first 500 sessions by id")).to_be_visible()
    page.get_by_label("Filter").fill("s502")
    expect(names(page)).to_have_text(["s502"])
    page.get_by_label("Filter").clear()
    page.get_by_text("Load more").click()
    expect(names(page)).to_have_count(503)
    expect(page.get_by_text("Load more")).to_be_hidden()


def test_signing_out_clears_the_ticks(page, visit, own, secret):
    run(own, "ticked", [])
    visit()
    page.get_by_label("Compare ticked").check()
    button(page, "Sign out").click()
    page.get_by_label("Token").fill(secret)
    page.keyboard.press("Enter")
    expect(page.get_by_label("Compare ticked")).not_to_be_checked()


def test_comparing(page, visit, own):
    dips = run(own, "dips", [4, 2, 1, 2, 4])
    run(own, "peaks", [1.5, 2, 3, 2, 1.5], optimizer={"name": "sgd", "lr": 0.25})
    run(own, "left-out", [1])
    visit()
    for id in ("dips", "peaks"):
        page.get_by_label(f"Compare {id}").check()
    button(page, "Compare 2").click()

    loss = chart(page, "Loss")
    expect(loss.locator(".value")).to_have_text(["4", "1.5"])
    eventually(page, lambda: height_at_middle(loss, 0) == pytest.approx(0, abs=0.1))
    eventually(page, lambda: height_at_middle(loss, 1) == pytest.approx(1, abs=0.1))
    differences = page.get_by_role("table", name="Settings that differ").locator("tbody tr")
    expect(differences).to_have_text(["optimizer.lr0.50.25"])

    step(dips, 8)
    poll_now(page)
    expect(loss.locator(".value")).to_have_text(["8", "1.5"])
    dips.delete()
    poll_now(page)
    expect(page.get_by_role("cell", name="dips (no such session)")).to_be_visible()
    expect(loss.locator(".value").last).to_have_text("1.5")


def test_the_page_rides_out_an_outage(page, visit, guarded, own):
    session = run(own, "survivor", [1])
    visit()
    expect(names(page)).to_have_text(["survivor"])
    guarded.kill()
    poll_now(page)
    try:
        expect(page.get_by_role("alert")).to_contain_text("not answering")
        expect(names(page)).to_have_text(["survivor"])
    finally:
        guarded.start()
    step(session, 0.5)
    poll_now(page)
    expect(page.locator("[data-label=Loss]")).to_have_text("0.5")
    expect(page.locator("#trouble")).to_be_empty()


def test_the_api_page_works_offline_and_can_call_the_service(page, guarded, own, secret):
    run(own, "seen-from-docs", [])
    page.goto(f"{guarded.url}/docs")
    page.get_by_role("button", name="Authorize").first.click()
    page.locator(".modal-ux input").fill(secret)
    page.locator(".modal-ux button[type=submit]").click()
    page.locator(".modal-ux .btn-done").click()
    listing = page.locator(".opblock-get").filter(has=page.locator("[data-path='/v1/sessions']"))
    listing.locator(".opblock-summary-control").click()
    button(listing, "Try it out").click()
    button(listing, "Execute").click()
    expect(listing.locator(".live-responses-table")).to_contain_text("seen-from-docs")
    page.get_by_role("link", name="Gradwire dashboard").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Sign in")

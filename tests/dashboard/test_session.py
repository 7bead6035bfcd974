"""One session's page, against a live run."""

import csv
import re

import numpy as np
import pytest
from playwright.sync_api import expect
from safetensors.numpy import load_file

from gradwire import NotFound
from tests.dashboard.helpers import (
    button,
    chart,
    eventually,
    figure,
    height_at_middle,
    hidden,
    place_of,
    poll_now,
    run,
    step,
    trace,
)
from tests.service.test_checkpoints import rewritten

pytestmark = pytest.mark.slow

DECAY = [10.0**-power for power in range(9)]


@pytest.fixture
def session(page, client, new_id):
    session = run(client, new_id(), DECAY)
    page.goto(f"/#session={session.id}")
    expect(figure(page, "Step")).to_have_text("9")
    return session


def test_a_resumed_run_shows_both_counts(page, session):
    for updates, text in {4: "11 (5 in the charts)", 50: "13 (51 in the charts)"}.items():
        session.restore(rewritten(session.checkpoint(), updates=str(updates)))
        session.step({"w": [6.0, 8.0]}, loss=0.125)
        poll_now(page)
        expect(figure(page, "Step")).to_have_text(text)


def test_figures_and_charts_follow_the_run(page, session):
    expect(chart(page, "Metric")).to_contain_text("Report a validation metric")
    session.step({"w": [6.0, 8.0]}, loss=0.125)
    session.metric(0.75)
    for label, text in {"Step": "10", "Loss": "0.125", "Metric": "0.75", "Parameters": "2"}.items():
        expect(figure(page, label)).to_have_text(text)
    latest = {"Loss": "0.125", "Metric": "0.75", "Learning rate": "0.5"}
    for title, text in (latest | {"Gradient norm": "10", "Update norm": "5"}).items():
        expect(chart(page, title).locator(".value")).to_have_text(text)
        eventually(page, lambda title=title: len(trace(chart(page, title))) > 5)
    expect(chart(page, "Staleness")).to_be_hidden()
    expect(page.get_by_role("region", name="Settings")).to_contain_text("sgdlr 0.5")


def test_a_log_scale_straightens_a_decay_and_the_choice_is_kept(page, session):
    loss = chart(page, "Loss")
    eventually(page, lambda: height_at_middle(loss) == pytest.approx(0.5, abs=0.05))
    button(loss, "Loss: log scale").click()
    eventually(page, lambda: height_at_middle(loss) == pytest.approx(0, abs=0.05))
    page.reload()
    expect(button(loss, "Loss: log scale")).to_have_attribute("aria-pressed", "false")


def test_smoothing_calms_the_line_and_leaves_the_values(page, client, new_id):
    session = run(client, new_id(), [2.0 ** (6 * (i % 2) - i / 2) for i in range(39)])
    page.goto(f"/#session={session.id}")
    loss = chart(page, "Loss")
    eventually(page, lambda: len(trace(loss)) > 200)
    length = len(trace(loss))
    page.get_by_label("Smooth").check()
    eventually(page, lambda: 200 < len(trace(loss)) < 0.7 * length)
    expect(loss.locator(".value")).to_have_text("1.907e-6")


def test_a_zoom_holds_for_every_chart_while_the_run_goes_on(page, session):
    page.mouse.move(*place_of(chart(page, "Loss"), 2.5))
    page.mouse.down()
    page.mouse.move(*place_of(chart(page, "Loss"), 4.5), steps=3)
    page.mouse.up()
    page.mouse.move(0, 0)
    step(session, 1)
    expect(figure(page, "Step")).to_have_text("10")

    rate = chart(page, "Learning rate")
    for key, text in {"Home": "at step 2", "End": "at step 5"}.items():
        rate.get_by_role("application").press(key)
        expect(rate).to_contain_text(text)
    button(page, "Reset zoom").click()
    rate.get_by_role("application").press("Home")
    expect(rate).to_contain_text("at step 1")


def test_downloading_a_checkpoint(page, session):
    with page.expect_download() as download:
        button(page, "Checkpoint").click()
    assert download.value.suggested_filename == f"{session.id}.safetensors"
    assert load_file(download.value.path())["params/w"].tolist() == [-13.5, -18]


def test_downloading_the_history(page, session):
    with page.expect_download() as download:
        button(page, "CSV").click()
    assert download.value.suggested_filename == f"{session.id}.csv"
    with download.value.path().open(encoding="utf-8-sig", newline="") as file:
        assert [float(row["loss"]) for row in csv.DictReader(file)] == DECAY


def test_deleting_asks_first(page, session):
    dialog = page.get_by_role("dialog")
    button(page, "Delete").click()
    page.keyboard.press("Enter")  # Cancel has the focus.
    expect(dialog).to_have_count(0)
    assert session.info()["step"] == 9
    button(page, "Delete").click()
    button(dialog, "Delete").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Sessions")
    with pytest.raises(NotFound):
        session.info()


def test_a_deletion_that_is_late_spares_a_new_session_of_the_same_id(page, client, session):
    def hold_up(route):
        if route.request.method == "DELETE":
            session.delete()
            run(client, session.id, [7])
        route.continue_()

    page.route("**/v1/**", hold_up)
    button(page, "Delete").click()
    with page.expect_response(lambda response: response.request.method == "DELETE"):
        button(page.get_by_role("dialog"), "Delete").click()
    assert client.session(session.id).settings["step"] == 1


def test_a_session_that_is_deleted_elsewhere_and_made_again(page, client, session):
    session.delete()
    poll_now(page)
    expect(page.get_by_role("heading", level=1)).to_have_text("Not found")
    expect(page.get_by_role("main")).to_contain_text(f"No session is named “{session.id}”.")
    run(client, session.id, [7])
    expect(page.get_by_role("heading", level=1)).to_have_text(session.id)
    expect(figure(page, "Step")).to_have_text("1")
    expect(chart(page, "Loss").locator(".value")).to_have_text("7")


def test_a_dialog_does_not_reach_a_new_session_of_the_same_id(page, client, session):
    button(page, "Delete").click()
    with hidden(page):  # So that the page never sees the gap between the two.
        session.delete()
        run(client, session.id, [7])
    expect(figure(page, "Step")).to_have_text("1")
    expect(page.get_by_role("dialog")).to_have_count(0)
    expect(page.locator("#toast")).to_contain_text("was deleted and created again")


def test_an_address_that_names_another_route_is_not_found(page, session):
    page.goto(f"/#session={session.id}/history")
    expect(page.get_by_role("heading", level=1)).to_have_text("Not found")


def test_an_address_like_html_stays_text(page):
    page.goto("/#session=<img src=x>")
    expect(page.get_by_role("heading", level=1)).to_have_text("Not found")
    expect(page.get_by_role("main")).to_contain_text("<img src=x>")
    expect(page.locator("main img")).to_have_count(0)


def test_staleness_and_a_worker_that_stops_while_others_go_on(page, client, new_id):
    params, grads = {"w": np.zeros(2)}, {"w": np.ones(2)}
    quick = client.create(params, worker="quick", optimizer="sgd", workers={"mode": "async"})
    slow = client.session(quick.id, worker="slow")
    stale = {"w": np.zeros(2)}
    slow.load(stale)
    for _ in range(3):
        quick.update(params, grads)
    slow.update(stale, grads)
    page.goto(f"/#session={quick.id}")
    cells = page.get_by_role("row", name="slow").get_by_role("cell")
    expect(cells.nth(2)).to_have_text("3")
    expect(chart(page, "Staleness").locator(".value")).to_have_text("3")

    def is_slow_alone_quiet():
        quick.update(params, grads)
        return page.locator(".workers .state").all_inner_texts() == ["active", "quiet"]

    eventually(page, is_slow_alone_quiet)


def test_watching_asks_little_and_nothing_while_hidden(page, session):
    asked = []
    page.on("request", lambda request: asked.append((request.method, request.url)))
    eventually(page, lambda: len(asked) >= 2)
    ((method, url),) = set(asked)  # Not even the history, while nothing changes.
    assert method == "GET" and re.search(f"/v1/sessions/{session.id}$", url)

    with hidden(page):
        # Timed in the page, since word of an earlier request may reach the test late.
        since = page.evaluate("performance.now()")
        page.wait_for_timeout(1500)  # Longer than the pause between two polls.
        starts = page.evaluate("performance.getEntriesByType('resource').map(e => e.startTime)")
        assert max(starts) < since
        step(session)
    expect(figure(page, "Step")).to_have_text("10")

"""One session's page, against a live run."""

import math
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from playwright.sync_api import expect
from safetensors.numpy import load_file

from gradwire import NotFound
from tests.dashboard.helpers import (
    HTML,
    button,
    chart,
    eventually,
    figure,
    height_at_middle,
    place_of,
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


def test_a_solver_shows_how_it_ended(page, client):
    session = client.create([0.0], optimizer="lbfgs", bounds={"w": [0, 1]}, stop={"max_steps": 2})
    for loss in 0.5, 7:
        session.step([-1.0], loss=loss)
    page.goto(f"/#session={session.id}")
    expect(figure(page, "Loss")).to_have_text("0.5")
    expect(page.locator(".facts")).to_contain_text("Gave up: the run has taken max_steps=2.")
    expect(page.locator(".settings")).to_contain_text("bounds")


def test_a_resumed_run_shows_both_counts(page, session):
    for updates, text in {4: "11 (5 in the charts)", 50: "13 (51 in the charts)"}.items():
        session.restore(rewritten(session.checkpoint(), updates=str(updates)))
        session.step({"w": [6.0, 8.0]}, loss=0.125)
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


def test_values_that_cannot_be_drawn_are_counted(page, client, new_id):
    session = run(client, new_id(), [1e-320, 1.7e308, -1.7e308, 0, math.inf, math.nan])
    page.goto(f"/#session={session.id}")
    loss = chart(page, "Loss")
    expect(figure(page, "Loss")).to_have_text("\u2013")
    expect(loss.locator(".note")).to_have_text("Left out: 2 updates with no finite loss")
    expect(loss.locator(".value")).to_have_text("not finite")
    eventually(page, lambda: len(trace(loss)) > 200)
    button(loss, "Loss: log scale").click()
    expect(loss).to_contain_text("Left out: 2 updates with no finite loss, 2 values not above zero")
    eventually(page, lambda: len(trace(loss)) > 100)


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


def test_changing_the_rate_changes_the_next_step(page, session):
    button(page, "Change rate").click()
    dialog = page.get_by_role("dialog")
    dialog.get_by_label("Learning rate").fill("-1")
    button(dialog, "Apply").click()
    expect(dialog.get_by_role("alert")).to_contain_text("lr")
    dialog.get_by_label("Learning rate").fill("2.5e-1")
    button(dialog, "Apply").click()
    expect(figure(page, "Set rate")).to_have_text("0.25")
    assert step(session) == [-0.75, -1]


def test_downloading_a_checkpoint(page, session):
    with page.expect_download() as download:
        button(page, "Checkpoint").click()
    assert download.value.suggested_filename == f"{session.id}.safetensors"
    assert load_file(download.value.path())["params/w"].tolist() == [-13.5, -18]


def test_forking_shows_a_refusal_as_text_then_opens_the_copy(page, client, session):
    button(page, "Fork").click()
    dialog = page.get_by_role("dialog")
    dialog.get_by_label("New id").fill(HTML)
    button(dialog, "Fork").click()
    expect(dialog.get_by_role("alert")).to_contain_text(HTML)
    expect(dialog.locator("img, b")).to_have_count(0)

    dialog.get_by_label("New id").fill(f"{session.id}.b")
    dialog.get_by_label("Learning rate").fill("2")
    button(dialog, "Fork").click()
    expect(page.get_by_role("heading", level=1)).to_have_text(f"{session.id}.b")
    expect(figure(page, "Step")).to_have_text("9")
    assert page.locator(".heading .state").inner_text() == "idle"
    assert client.session(f"{session.id}.b").settings["lr"] == 2
    assert session.info()["lr"] == 0.5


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


def test_a_session_that_is_deleted_elsewhere(page, session):
    session.delete()
    expect(page.get_by_role("heading", level=1)).to_have_text("Not found")


def test_an_address_like_html_stays_text(page):
    page.goto("/#session=<img src=x>")
    expect(page.get_by_role("heading", level=1)).to_have_text("Not found")
    expect(page.get_by_role("main")).to_contain_text("<img src=x>")
    expect(page.locator("main img")).to_have_count(0)


def test_a_round_names_who_it_waits_for_and_names_stay_text(page, client):
    settings = {"workers": {"mode": "sync", "count": 2}, "groups": [{"match": [HTML], "lr": 1}]}
    quick = client.create({HTML: np.zeros((2, 3))}, worker="quick", optimizer="sgd", **settings)
    slow = client.session(quick.id, worker=HTML)
    slow.load({HTML: np.zeros((2, 3))})
    grads = {HTML: np.ones((2, 3))}
    page.goto(f"/#session={quick.id}")
    workers = page.get_by_role("region", name="Workers")
    with ThreadPoolExecutor() as pool:
        for awaited in ("1 worker not yet seen", HTML):
            waiting = pool.submit(quick.step, grads)
            expect(workers).to_contain_text(f"Waiting for {awaited}")
            expect(workers.get_by_role("row", name="quick")).to_contain_text("waiting")
            slow.step(grads)
            waiting.result()
    expect(workers).to_contain_text("No round is open")
    expect(workers.get_by_role("cell", name=HTML)).to_be_visible()
    expect(page.get_by_role("region", name="Tensors")).to_contain_text(f"{HTML}2 \u00d7 3")
    expect(page.get_by_role("region", name="Settings")).to_contain_text("<b>bold</b>")
    expect(page.locator("main img, main b")).to_have_count(0)


def test_a_population_shows_its_open_round(page, client):
    workers = {"mode": "population", "count": 3}
    session = client.create([0.0], worker="phone", optimizer="sgd", workers=workers)
    session.send([1.0])
    page.goto(f"/#session={session.id}")
    card = page.get_by_role("region", name="Workers")
    expect(card).to_contain_text("population mode · 3 a round")
    expect(card).to_contain_text("Waiting for 2 workers")
    session.close_round(0)
    expect(card).to_contain_text("No round is open")
    expect(card.get_by_role("row", name="phone")).to_contain_text("away")


def test_staleness(page, client, new_id):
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


def test_watching_asks_little_and_nothing_while_hidden(page, session):
    asked = []
    page.on("request", lambda request: asked.append((request.method, request.url)))
    eventually(page, lambda: len(asked) >= 2)
    ((method, url),) = set(asked)  # Not even the history, while nothing changes.
    assert method == "GET" and re.search(f"/v1/sessions/{session.id}$", url)

    set_hidden = """hidden => {
        Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    page.evaluate(set_hidden, True)
    asked.clear()
    page.wait_for_timeout(2500)
    assert asked == []
    step(session)
    page.evaluate(set_hidden, False)
    expect(figure(page, "Step")).to_have_text("10")

"""Who a run waits for, wherever the run is shown."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.dashboard.dialogs import press
from tests.dashboard.helpers import HTML, button, poll_now, skip_ahead, state
from tests.dashboard.setups import on_a_phone

pytestmark = pytest.mark.slow


def color(element):
    return element.evaluate("element => getComputedStyle(element).color")


@pytest.mark.parametrize("store", ["sqlite"])
def test_a_round_names_who_it_waits_for_and_names_stay_text(page, client):
    settings = {"workers": {"mode": "sync", "count": 2}, "groups": [{"match": [HTML], "lr": 1}]}
    quick = client.create({HTML: np.zeros((2, 3))}, worker="quick", optimizer="sgd", **settings)
    slow = client.session(quick.id, worker=HTML)
    slow.load({HTML: np.zeros((2, 3))})
    grads = {HTML: np.ones((2, 3))}
    workers = page.get_by_role("region", name="Workers")
    with ThreadPoolExecutor() as pool:
        for awaited in ("1 worker not yet seen", HTML):
            waiting = pool.submit(quick.step, grads)
            page.goto(f"/#filter={quick.id}")
            expect(page.locator("tbody .state")).to_have_text(f"waiting for {awaited}")
            page.get_by_role("link", name=quick.id).click()
            expect(state(page)).to_have_text(f"waiting for {awaited}")
            expect(workers).to_contain_text(f"Waiting for {awaited}")
            if awaited == HTML:
                expect(workers.locator(".state")).to_have_text(["awaited", "waiting"])
                assert color(workers.locator(".state").first) == color(state(page))
            slow.step(grads)
            waiting.result()
    poll_now(page)
    expect(workers).to_contain_text("No round is open")
    expect(workers.get_by_role("cell", name=HTML)).to_be_visible()
    expect(page.get_by_role("region", name="Tensors")).to_contain_text(f"{HTML}2 \u00d7 3")
    expect(page.get_by_role("region", name="Settings")).to_contain_text("<b>bold</b>")
    expect(page.locator("main img, main b")).to_have_count(0)


def test_the_list_names_the_slowest_in_more_ssp_runs_than_it_reads_at_once(page, client, new_id):
    prefix, workers = new_id(), {"mode": "ssp", "count": 2, "max_lead": 1}
    for number in range(5):
        quick = client.create([0.0], id=f"{prefix}-{number}", worker="quick", workers=workers)
        slow = client.session(quick.id, worker=f"slow{number}")
        slow.load(np.zeros(1))
        for session in quick, slow, quick:
            session.update(np.zeros(1), [1.0])
    page.goto(f"/#filter={prefix}")
    skip_ahead(page, seconds=6)
    awaited = [f"waiting for slow{number}" for number in reversed(range(5))]
    expect(page.locator("tbody .state")).to_have_text(awaited)


@on_a_phone
def test_a_population_shows_its_open_round_and_counts_the_rows_it_has(page, client):
    workers = {"mode": "population", "count": 20}
    session = client.create([0.0], worker="phone0", optimizer="sgd", workers=workers)
    for number in range(18):
        client.session(session.id, worker=f"phone{number}").send([1.0])
    page.goto(f"/#session={session.id}")
    card = page.get_by_role("region", name="Workers")
    expect(state(page)).to_have_text("waiting for 2 workers")
    expect(card).to_contain_text("population mode · 20 a round · 18 recent workers")
    expect(card.locator("tbody tr")).to_have_count(16)
    press(button(card, "Show 2 more"))
    expect(card.locator("tbody tr")).to_have_count(18)
    assert card.locator(".scrolls").evaluate("box => box.scrollHeight == box.clientHeight")

    session.close_round(0)
    poll_now(page)
    expect(card).to_contain_text("No round is open")
    expect(card.get_by_role("row", name="phone17")).to_contain_text("away")

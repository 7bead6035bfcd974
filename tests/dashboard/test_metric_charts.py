"""A chart for each metric."""

import pytest
from playwright.sync_api import expect

from tests.dashboard.helpers import HTML, chart, eventually, poll_now, run, step, trace
from tests.dashboard.plots import hover, readout, report

pytestmark = pytest.mark.slow


def titles(page):
    return page.locator(".chart h2")


def test_each_name_gets_a_chart_as_it_comes_and_stays_text(page, client, http, new_id):
    session = run(client, new_id(), [3])
    page.goto(f"/#session={session.id}")
    expect(chart(page, "Metric")).to_contain_text("Report a validation metric")
    names = {HTML: HTML, "Loss": "Loss (metric)", "__proto__": "__proto__", "a.b c": "a.b c"}
    for value, name in enumerate(names):
        report(http, session, value, name)
    step(session, 2)
    report(http, session, 0.5, "a.b c")
    poll_now(page)

    expect(readout(chart(page, "a.b c"))).to_have_text(["at step 2", "0.5"])
    expect(chart(page, "Metric")).to_have_count(0)
    hover(page, chart(page, "Loss"), 1)
    for value, title in enumerate(names.values()):
        expect(readout(chart(page, title))).to_have_text(["at step 1", str(value)])
    expect(page.locator("main img, main b")).to_have_count(0)


def test_a_hundred_metrics_with_long_names(page, client, http, new_id):
    session = run(client, new_id(), [3])
    names = [f"{'x' * 120}{number}" for number in range(100)]
    for value, name in enumerate(names):
        report(http, session, value, name)
    page.set_viewport_size({"width": 340, "height": 700})
    page.goto(f"/#session={session.id}")
    expect(titles(page).filter(has_text="xxx")).to_have_text(names)
    last = chart(page, names[-1])
    expect(last.locator(".value")).to_have_text("99")
    eventually(page, lambda: len(trace(last)) > 5)
    assert page.evaluate("document.documentElement.scrollWidth") == 340


def test_the_chart_that_a_plateau_schedule_watches_says_so(page, client, http, new_id):
    session = run(client, new_id(), [3], schedule={"name": "plateau", "metric": "val_loss"})
    report(http, session, 0.9, "accuracy")
    page.goto(f"/#session={session.id}")
    remarks = page.locator(".chart .remark:not(:empty)")
    watched = "The plateau schedule watches this"
    expect(titles(page).nth(1)).to_have_text("val_loss")
    expect(chart(page, "val_loss")).to_contain_text(f"{watched}, and has had no report of it.")
    report(http, session, 2.5, "val_loss")
    poll_now(page)
    expect(remarks).to_have_text([f"{watched}."])

    for options, title in [({"metric": None}, "Metric"), ({"every": 5}, "Loss")]:
        session.patch(schedule={"name": "plateau", **options})
        poll_now(page)
        expect(chart(page, title)).to_contain_text(watched)
        expect(remarks).to_have_count(1)

"""A fork gets the rate that its dialog showed."""

import pytest
from playwright.sync_api import expect

from tests.dashboard.dialogs import (
    forecast,
    open_dialog,
    press,
    rate_field,
    replace_schedule,
    toast,
)
from tests.dashboard.helpers import HTML, button, figure, next_rate, poll_now, run, state
from tests.dashboard.setups import on_a_phone, with_decimal_commas

pytestmark = pytest.mark.slow


def forked(page, client, parent):
    press(button(page.get_by_role("dialog"), "Fork"))
    expect(page.get_by_role("heading", level=1)).to_have_text(f"{parent.id}-fork")
    return client.session(f"{parent.id}-fork")


def test_a_bad_or_taken_id_is_refused_in_plain_text(page, client, new_id):
    parent = run(client, new_id(), [1, 1])
    dialog = open_dialog(page, parent, "Fork")
    for id, cause in {HTML: f"“{HTML}” cannot be an id", parent.id: "exists already"}.items():
        dialog.get_by_label("New id").fill(id)
        button(dialog, "Fork").click()
        expect(dialog.get_by_role("alert")).to_contain_text(cause)
        expect(dialog.locator("img, b")).to_have_count(0)

    dialog.get_by_label("New id").fill(f"{parent.id}-fork")
    rate_field(dialog).fill("2")
    copy = forked(page, client, parent)
    expect(figure(page, "Step")).to_have_text("2")
    assert state(page).inner_text() == "idle"
    assert (next_rate(copy), next_rate(parent)) == (2, 0.5)


@on_a_phone
@with_decimal_commas
def test_a_fork_of_a_finished_run_is_told_that_its_schedule_has_ended(page, client, new_id):
    parent = run(client, new_id(), [1] * 3, schedule={"name": "cosine", "total_steps": 3})
    dialog = open_dialog(page, parent, "Fork")
    expect(dialog).to_contain_text("The cosine schedule has ended, so the rate stays at 0.")
    rate_field(dialog).fill("0,05")
    press(button(dialog, "Fork"))
    expect(dialog.get_by_role("alert")).to_contain_text("The cosine schedule has ended.")
    expect(dialog.get_by_text("To use this rate").filter(visible=True)).to_have_count(1)

    replace_schedule(dialog)
    expect(forecast(dialog)).to_have_text(["0", "0.05"])
    assert next_rate(forked(page, client, parent)) == pytest.approx(0.05)


@pytest.mark.parametrize(
    "schedule",
    [
        {"name": "plateau", "patience": 0, "factor": 0.5},
        {"name": "exponential", "steps": 1, "factor": 0.5},
        {"name": "piecewise", "boundaries": [1], "values": [1, 0.25]},
    ],
    ids=lambda schedule: schedule["name"],
)
def test_a_fork_gets_the_rate_shown_though_its_parents_changes(page, client, new_id, schedule):
    parent = run(client, new_id(), [1], schedule=schedule)
    parent.metric(1)
    parent.metric(1)
    dialog = open_dialog(page, parent, "Fork")
    expect(rate_field(dialog)).to_have_value("0.25")
    parent.patch(optimizer={"lr": 8}, schedule="constant")
    poll_now(page)
    expect(forecast(dialog)).to_have_text(["8", "0.25"])
    copy = forked(page, client, parent)
    expect(toast(page)).to_contain_text("The next step's rate is 0.25.")
    assert next_rate(copy) == 0.25


def test_a_solver_is_forked_without_a_rate(page, client, new_id):
    parent = client.create([0.0], id=new_id(), optimizer="lbfgs")
    parent.step([-1.0], loss=1)
    dialog = open_dialog(page, parent, "Fork")
    expect(dialog).to_contain_text("has no rate")
    expect(rate_field(dialog)).to_have_count(0)
    assert forked(page, client, parent).info()["step"] == 1


def test_shards_show_only_where_there_are_some_and_a_fork_keeps_them(page, client, new_id):
    settings, tensors = (page.get_by_role("region", name=name) for name in ("Settings", "Tensors"))
    whole = run(client, new_id(), [1])
    page.goto(f"/#session={whole.id}")
    expect(settings).to_contain_text("accumulate")
    expect(settings).not_to_contain_text("shards")
    expect(tensors).to_contain_text("1 tensor · the service")

    parent = whole.fork(new_id(), shards=2)
    dialog = open_dialog(page, parent, "Fork")
    expect(settings).to_contain_text("shards2")
    expect(tensors).to_contain_text("1 tensor in 2 slices")
    rate_field(dialog).fill("2")
    copy = forked(page, client, parent)
    assert (copy.settings["shards"], next_rate(copy)) == (2, 2)

"""Change rate, under each thing that can stand between a rate and the next step."""

import pytest
import torch
from playwright.sync_api import expect
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR

from gradwire.torch import RemoteOptimizer
from tests.dashboard.dialogs import (
    forecast,
    notices,
    open_dialog,
    press,
    rate_field,
    replace_schedule,
    toast,
)
from tests.dashboard.helpers import button, chart, figure, next_rate, note, poll_now, run, step
from tests.dashboard.setups import on_a_phone, on_both_stores, with_decimal_commas

pytestmark = pytest.mark.slow

SPELLINGS = {
    "0,001": "0.001",
    "2e-3": "0.002",
    "1,5e-3": "0.0015",
    " ,25 ": "0.25",
    "\uff10\uff0e\uff10\uff14": "0.04",
    "+3E\u22122": "0.03",
    "1,5": "1.5",
    "0": "0",
}
REFUSALS = {
    "1,000": "two ways",
    "": "as a number",
    "-0,1": "negative",
    "1.000": "two ways",
    "0,000 1": "as a number",
    "1e999": "too large",
    "1.000,5": "as a number",
    "1e-999": "too close to 0",
    "10\u00b3": "as a number",
    "\u22121": "negative",
    "0x10": "as a number",
}


def apply(dialog, text):
    rate_field(dialog).fill(text)
    press(button(dialog, "Apply"))


@on_both_stores
def test_the_rate_typed_is_the_next_steps_on_a_schedule(page, client, new_id):
    session = run(client, new_id(), [1] * 4, schedule={"name": "exponential", "steps": 1})
    dialog = open_dialog(page, session, "Change rate")
    expect(rate_field(dialog)).to_have_value("5e-5")
    rate_field(dialog).fill("0.0001")
    expect(forecast(dialog)).to_have_text(["5e-5", "1e-4"])
    expect(forecast(dialog, "Base rate")).to_have_text(["0.5", "1"])

    assert next_rate(session) == pytest.approx(5e-5)
    poll_now(page)
    expect(forecast(dialog)).to_have_text(["5e-6", "1e-4"])
    button(dialog, "Apply").click()
    expect(toast(page)).to_have_text("The next step's rate is 1e-4.")
    assert next_rate(session) == pytest.approx(1e-4)
    poll_now(page)
    expect(figure(page, "Next rate")).to_have_text("1e-5")
    expect(notices(page)).to_be_empty()


def test_a_piecewise_schedule_must_be_replaced(page, client, new_id):
    schedule = {"name": "piecewise", "boundaries": [1], "values": [0.5, 0.25]}
    session = run(client, new_id(), [1], schedule=schedule)
    dialog = open_dialog(page, session, "Change rate")
    apply(dialog, "0.0001")
    expect(dialog.get_by_role("alert")).to_contain_text("piecewise schedule cannot give this rate")
    assert next_rate(session) == 0.25

    replace_schedule(dialog)
    expect(forecast(dialog)).to_have_text(["0.25", "1e-4"])
    button(dialog, "Apply").click()
    expect(dialog).to_have_count(0)
    assert next_rate(session) == pytest.approx(1e-4)


def test_applying_the_rate_shown_keeps_a_plateaus_cuts(page, client, new_id):
    schedule = {"name": "plateau", "patience": 0, "factor": 1 / 7}
    session = run(client, new_id(), [1], schedule=schedule)
    for _ in range(3):
        session.metric(1)
    before = session.info()
    dialog = open_dialog(page, session, "Change rate")
    button(dialog, "Apply").click()
    expect(toast(page)).to_have_text("Nothing was changed.")

    button(page, "Change rate").click()
    expect(rate_field(dialog)).to_have_value("0.0102041")
    apply(dialog, "0.0102041 ")
    expect(toast(page)).to_contain_text("0.0102")
    assert session.info()["optimizer"] == before["optimizer"]
    assert next_rate(session) == pytest.approx(0.5 / 49)


def test_rprop_is_said_to_keep_its_step_sizes(page, client, new_id):
    session = run(client, new_id(), [1], optimizer={"name": "rprop", "lr": 1})
    apply(open_dialog(page, session, "Change rate"), "8")
    expect(toast(page)).to_have_text("The rate is 8, but Rprop keeps its step sizes.")
    assert step(session) == [-1.2, -1.2]


@on_a_phone
@with_decimal_commas
def test_a_rate_is_read_as_it_was_meant_or_refused(page, client, new_id):
    session = run(client, new_id(), [1])
    dialog = open_dialog(page, session, "Change rate")
    for text, cause in REFUSALS.items():
        rate_field(dialog).fill(text)
        page.keyboard.press("Enter")
        expect(dialog.get_by_role("alert")).to_contain_text(cause)
    for text, rate in SPELLINGS.items():
        rate_field(dialog).fill(text)
        expect(forecast(dialog)).to_have_text(["0.5", rate])
    assert session.info()["lr"] == 0.5

    rate_field(dialog).clear()
    page.keyboard.type("0,001")
    press(button(dialog, "Apply"))
    expect(dialog).to_have_count(0)
    assert next_rate(session) == pytest.approx(0.001)


def test_a_comma_is_a_decimal_mark_in_english_too(page, client, new_id):
    dialog = open_dialog(page, run(client, new_id(), [1]), "Change rate")
    for text, rate in {"0,001": "0.001", "1.000": "1"}.items():
        rate_field(dialog).fill(text)
        expect(forecast(dialog)).to_have_text(["0.5", rate])
    apply(dialog, "1,000")
    expect(dialog.get_by_role("alert")).to_contain_text("two ways")


class Script:
    """Trains one weight through the torch adapter. A scheduler halves the rate at each step."""

    def __init__(self, service, id, scheduler=None, **settings):
        self.id, self.weight = id, torch.zeros(1, dtype=torch.float64, requires_grad=True)
        self.optimizer = RemoteOptimizer(
            [self.weight], "sgd", lr=1, url=service.url, id=id, **settings
        )
        self.scheduler = scheduler and scheduler(self.optimizer)

    def step(self):
        """The rate that was used."""
        before = self.weight.item()
        self.weight.grad = torch.ones_like(self.weight)
        self.optimizer.step()
        if self.scheduler:
            self.scheduler.step()
        return before - self.weight.item()


def from_the_last_rate(optimizer):
    return ExponentialLR(optimizer, 0.5)


def from_the_first_rate(optimizer):
    return LambdaLR(optimizer, lambda step: 0.5**step)


def test_a_torch_script_with_no_scheduler_takes_the_rate(page, service, new_id):
    script = Script(service, new_id())
    script.step()
    apply(open_dialog(page, script, "Change rate"), "8")
    expect(toast(page)).to_have_text("The next step's rate is 8.")
    assert [script.step(), script.step()] == [8, 8]
    poll_now(page)
    expect(figure(page, "Step")).to_have_text("3")
    expect(figure(page, "Next rate")).to_have_text("8")


@pytest.mark.parametrize(
    ("scheduler", "later"), [(from_the_last_rate, 4), (from_the_first_rate, 0.125)]
)
def test_a_torch_scheduler_is_said_to_override_the_rate(page, service, new_id, scheduler, later):
    script = Script(service, new_id(), scheduler)
    assert [script.step(), script.step()] == [1, 0.5]
    dialog = open_dialog(page, script, "Change rate")
    expect(figure(page, "Latest rate")).to_have_text("0.5")
    expect(note(page, "Latest rate")).to_have_text("from the script")
    rate_field(dialog).fill("8")
    expect(forecast(dialog)).to_have_text(["the script's"] * 2)
    expect(forecast(dialog, "Session's own rate")).to_have_text(["1", "8"])
    button(dialog, "Apply").click()
    expect(toast(page)).to_contain_text("a rate that the script sends overrides it")

    assert [script.step(), script.step()] == [0.25, later]
    poll_now(page)
    expect(notices(page)).to_contain_text(f"Step 3 of {script.id} used the rate 0.25, not 8.")
    expect(figure(page, "Latest rate")).to_have_text(str(later))


def test_a_scheduler_that_patches_the_session_is_found_out(page, service, new_id):
    schedule = {"name": "wsd", "total_steps": 100}
    script = Script(service, new_id(), from_the_first_rate, schedule=schedule)
    assert [script.step(), script.step()] == [1, 0.5]
    apply(open_dialog(page, script, "Change rate"), "8")
    expect(toast(page)).to_contain_text("8")
    assert script.step() == 0.25
    poll_now(page)
    expect(notices(page)).to_contain_text("used the rate 0.25, not 8.")
    button(notices(page), "Dismiss").click()
    expect(notices(page)).to_be_empty()


def test_a_level_scheduler_that_lets_one_step_through_is_found_out(page, service, new_id):
    script = Script(service, new_id(), lambda each: LambdaLR(each, lambda step: 1))
    script.step()
    apply(open_dialog(page, script, "Change rate"), "8")
    expect(toast(page)).to_contain_text("8")
    for rate, steps in (8, "2"), (1, "3"):
        assert script.step() == rate
        poll_now(page)
        expect(figure(page, "Step")).to_have_text(steps)
    expect(notices(page)).to_contain_text(f"Step 3 of {script.id} used the rate 1, not 8.")


def test_a_run_that_has_ended_is_promised_no_next_step(page, client, new_id):
    session = run(client, new_id(), [2, 1], stop={"max_steps": 2})
    dialog = open_dialog(page, session, "Change rate")
    expect(dialog).to_contain_text("The run has ended")
    expect(figure(page, "Next rate")).to_have_count(0)
    rate_field(dialog).fill("8")
    expect(forecast(dialog, "Session's own rate")).to_have_text(["0.5", "8"])
    expect(forecast(dialog)).to_have_text(["none", "none"])
    button(dialog, "Apply").click()
    expect(toast(page)).to_have_text("The rate is 8, but the run has ended.")
    assert step(session, 1) == [0, 0]


def test_a_rate_that_no_tensor_takes_is_not_shown(page, client, http, new_id):
    session = client.create({"a1": [0.0], "b.1": [0.0], "w[0]": [0.0]}, id=new_id())
    page.goto(f"/#session={session.id}")
    for match, is_reached in [
        (["[!a]*"], True),
        (["w[0]", "[a-c]*1"], False),
        (["w*", "?.?"], True),
        (["*"], False),
    ]:
        session.patch(groups=[{"match": match, "lr": 2}])
        trial = http.patch(f"/v1/sessions/{session.id}?dry_run=true", json={"next_lr": 1})
        assert trial.is_success == is_reached
        poll_now(page)
        expect(note(page, "Next rate")).to_have_text(["some groups have their own"] * is_reached)
        expect(button(page, "Change rate")).to_be_visible(visible=is_reached)
    expect(chart(page, "Learning rate")).to_contain_text("Groups with their own rate do not use")

    button(page, "Fork").click()
    expect(page.get_by_role("dialog")).to_contain_text("in a group with its own rate")
    button(page.get_by_role("dialog"), "Fork").click()
    expect(toast(page)).to_have_text(f"Forked {session.id} at step 0.")

"""Changes whose reply comes late, or never."""

import contextlib
import os
import signal

import pytest
from playwright.sync_api import expect

from tests.dashboard.dialogs import forecast, notices, open_dialog, rate_field, toast
from tests.dashboard.helpers import button, figure, poll_now, run
from tests.dashboard.setups import on_both_stores

pytestmark = pytest.mark.slow


@pytest.fixture
def session(client, new_id):
    return run(client, new_id(), [1])


@contextlib.contextmanager
def paused(service):
    os.killpg(service.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.killpg(service.pid, signal.SIGCONT)


def break_next_write(page, *, arrives):
    """The connection breaks after the service has acted, or before the request arrives."""
    broken = []

    def handle(route):
        if broken or route.request.method == "GET" or "dry_run" in route.request.url:
            return route.continue_()
        broken.append(route)
        if arrives:
            route.fetch()
        return route.abort()

    page.route("**/v1/**", handle)


def test_cancelling_a_change_in_flight_says_so_and_what_came_of_it(page, service, session):
    dialog = open_dialog(page, session, "Change rate")
    rate_field(dialog).fill("0.25")
    with paused(service):
        button(dialog, "Apply").click()
        button(dialog, "Cancel").click()
        expect(notices(page)).to_contain_text("was already sent, and may still go through.")
    expect(notices(page)).to_contain_text("went through. The next step's rate is 0.25.")
    expect(figure(page, "Next rate")).to_have_text("0.25")


def test_a_change_times_out_and_its_late_reply_still_counts(page, service, session):
    page.clock.install()
    dialog = open_dialog(page, session, "Change rate")
    rate_field(dialog).fill("0.25")
    with paused(service):
        button(dialog, "Apply").click()
        page.clock.run_for(20_000)
        expect(dialog.get_by_role("alert")).to_contain_text("timed out. It may still go through.")
        expect(page.locator("#trouble")).to_contain_text("This is how things stood at")
    expect(toast(page)).to_have_text("The next step's rate is 0.25.")
    expect(dialog).to_have_count(0)


def test_a_forecast_that_got_no_reply_is_asked_for_again(page, session):
    dialog = open_dialog(page, session, "Change rate")
    page.route("**/*dry_run*", lambda route: route.abort())
    rate_field(dialog).fill("0.25")
    expect(dialog).to_contain_text("The service is not answering.")
    page.unroute_all()
    poll_now(page)
    expect(forecast(dialog)).to_have_text(["0.5", "0.25"])


def test_a_cancelled_fork_that_is_refused_later(page, service, session):
    dialog = open_dialog(page, session, "Fork")
    dialog.get_by_label("New id").fill(session.id)
    with paused(service):
        button(dialog, "Fork").click()
        page.keyboard.press("Escape")
        expect(notices(page)).to_contain_text("may still go through")
    expect(notices(page)).to_contain_text("did not go through. A session named")


@on_both_stores
def test_a_lost_reply_and_a_retry_make_one_fork(page, http, session):
    dialog = open_dialog(page, session, "Fork")
    break_next_write(page, arrives=True)
    button(dialog, "Fork").click()
    expect(dialog.get_by_role("alert")).to_contain_text("may still go through")
    session.patch(optimizer={"lr": 8})
    poll_now(page)
    expect(figure(page, "Next rate")).to_have_text("8")
    button(dialog, "Fork").click()
    expect(page.get_by_role("heading", level=1)).to_have_text(f"{session.id}-fork")
    expect(figure(page, "Next rate")).to_have_text("0.5")
    assert len(http.get("/v1/sessions", params={"search": session.id}).json()["sessions"]) == 2


def test_a_lost_reply_and_a_retry_make_one_change(page, session):
    dialog = open_dialog(page, session, "Change rate")
    break_next_write(page, arrives=True)
    rate_field(dialog).fill("0.25")
    button(dialog, "Apply").click()
    expect(dialog.get_by_role("alert")).to_contain_text("may still go through")
    session.patch(optimizer={"lr": 8})
    button(dialog, "Apply").click()
    expect(toast(page)).to_have_text("The next step's rate is 8.")
    assert session.info()["lr"] == 8


@pytest.mark.parametrize(
    ("action", "arrives", "outcome"),
    [("Fork", True, "A session named"), ("Delete", False, "The session still exists.")],
)
def test_giving_up_after_a_lost_reply_says_how_things_stand(
    page, session, action, arrives, outcome
):
    dialog = open_dialog(page, session, action)
    break_next_write(page, arrives=arrives)
    button(dialog, action).click()
    expect(dialog.get_by_role("alert")).to_contain_text("may still go through")
    button(dialog, "Cancel").click()
    expect(notices(page)).to_contain_text(f"got no reply. {outcome}")

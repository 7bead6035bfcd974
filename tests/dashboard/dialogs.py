"""Ways to work the dialogs of a session's page."""

from tests.dashboard.helpers import button


def open_dialog(page, session, action):
    page.goto(f"/#session={session.id}")
    press(button(page, action))
    return page.get_by_role("dialog")


def press(target):
    """With a finger if the device has a touch screen."""
    if target.page.evaluate("navigator.maxTouchPoints"):
        target.tap()
    else:
        target.click()


def rate_field(dialog):
    return dialog.get_by_label("Learning rate")


def forecast(dialog, row="Next step"):
    """The rates before and after."""
    return dialog.get_by_role("row", name=row).get_by_role("cell")


def replace_schedule(dialog):
    press(dialog.get_by_label("Replace the schedule"))


def toast(page):
    return page.locator("#toast")


def notices(page):
    return page.locator("#notices")

"""Finding sessions in the list."""

import pytest
from playwright.sync_api import expect

from tests.dashboard.helpers import button, run
from tests.dashboard.setups import on_a_phone, on_both_stores

pytestmark = pytest.mark.slow


@on_both_stores
@on_a_phone
def test_tags_are_found_and_the_filter_and_ticks_are_kept(page, client, new_id):
    sweep = new_id()
    first = run(client, new_id(), [1], tags={"sweep": sweep, "note": "R&D #1+"})
    second = run(client, new_id(), [1], tags=[sweep, "größer"])
    page.goto("/")
    box, names = page.get_by_label("Filter"), page.locator("tbody a")
    for text, session in {f"{sweep} GRÖßER": second, f"sweep={sweep} r&d #1+": first}.items():
        box.fill(text)
        expect(names).to_have_text([session.id])
        page.get_by_label(f"Compare {session.id}").tap()
    expect(page.locator("tbody li")).to_have_text([f"sweep={sweep}", "note=R&D #1+"])

    button(page, "Compare 2").tap()
    expect(page.get_by_role("heading", level=1)).to_have_text("Compare")
    page.go_back()
    expect(box).to_have_value(text)
    expect(names).to_have_text([first.id])
    button(page, "Clear ticks").tap()
    expect(page.get_by_label(f"Compare {first.id}")).not_to_be_checked()

    box.fill(f"{sweep} absent")
    expect(page.get_by_text("No session matches.")).to_be_visible()
    expect(page.get_by_text("No sessions yet")).to_be_hidden()


def test_a_tags_number_is_shown_exactly_and_as_the_filter_finds_it(page, client, new_id):
    session = run(client, new_id(), [1], tags={"seed": 2**63 + 1, "scale": 1.0, "most": 1e21})
    tags = [f"seed={2**63 + 1}", "scale=1.0", "most=1e21"]
    for address in f"filter={session.id} {' '.join(tags)}", f"session={session.id}":
        page.goto(f"/#{address}")
        expect(page.get_by_role("list", name="Tags").locator("li")).to_have_text(tags)

"""By keyboard, on a phone, and in light and dark."""

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.dashboard.helpers import button, chart, eventually, figure, place_of, run, step, trace

pytestmark = pytest.mark.slow

# Each visible text's colour, and that of the nearest background behind it, as sRGB.
TEXT_COLORS = """() => {
    const brush = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
    const rgba = (color) => {
        brush.reset();
        brush.fillStyle = color;
        brush.fillRect(0, 0, 1, 1);
        return [...brush.getImageData(0, 0, 1, 1).data];
    };
    const behind = (element) => {
        const color = rgba(getComputedStyle(element).backgroundColor);
        return color[3] ? color : behind(element.parentElement);
    };
    const hasText = (element) => [...element.childNodes].some((node) => node.data?.trim());
    return [...document.body.querySelectorAll("*")]
        .filter((element) => element.checkVisibility() && hasText(element))
        .map((e) => [e.textContent, rgba(getComputedStyle(e).color), behind(e)]);
}"""


def luminance(color):
    """As WCAG 2 defines it."""
    channels = np.array(color[:3]) / 255
    linear = np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)
    return linear @ [0.2126, 0.7152, 0.0722]


def tab_to(page, target):
    target.wait_for()
    for _ in range(40):
        page.keyboard.press("Tab")
        if target.evaluate("element => element.matches(':focus-visible')"):
            return
    raise AssertionError(f"Tab never reaches {target}")


@pytest.fixture
def views(page, client, new_id):
    """Opens each view in turn, with names as long as they can be."""
    params = {"t" * 200: np.zeros(2)}
    settings = {"optimizer": "sgd", "workers": {"mode": "async"}, "worker": "w" * 64}
    settings |= {"tags": ["g" * 200], "schedule": {"name": "power", "steps": 3}}
    first = client.create(params, id=f"0{new_id()}".ljust(128, "x"), **settings)
    first.update(params, {"t" * 200: np.ones(2)}, loss=-1.2345e-100)
    second = run(client, new_id(), [3, 2, 1])

    def views():
        for address, landmark in {
            "": page.get_by_role("link", name=first.id),
            f"compare={first.id},{second.id}": page.get_by_text("Settings that differ"),
            f"session={first.id}": page.get_by_role("region", name="Workers"),
        }.items():
            page.goto(f"/#{address}")
            expect(landmark).to_be_visible()
            yield
        button(page, "Fork").click()
        expect(page.get_by_role("dialog").get_by_role("cell").last).to_have_text("0.001")
        yield
        page.keyboard.press("Escape")
        button(page, "Delete").click()
        yield

    return views


def test_the_keyboard_alone_gets_everywhere(page, client, new_id):
    session = run(client, f"0{new_id()}", [4, 2, 1])
    page.goto("/")
    tab_to(page, page.get_by_label("Filter"))
    page.keyboard.type(session.id)
    expect(page.locator("tbody tr")).to_have_count(1)
    tab_to(page, page.get_by_label(f"Compare {session.id}"))
    page.keyboard.press("Space")
    step(session, 0.5)
    expect(page.locator("[data-label=Step]")).to_have_text("4")
    expect(page.get_by_label(f"Compare {session.id}")).to_be_focused()
    expect(page.get_by_label(f"Compare {session.id}")).to_be_checked()
    tab_to(page, page.get_by_role("link", name=session.id))
    page.keyboard.press("Enter")

    tab_to(page, button(page, "Change rate"))
    page.keyboard.press("Enter")
    page.keyboard.type("0.125\n")
    expect(figure(page, "Next rate")).to_have_text("0.125")
    expect(button(page, "Change rate")).to_be_focused()

    loss = chart(page, "Loss")
    tab_to(page, loss.get_by_role("application"))
    for key, value in [("ArrowLeft", "1"), ("ArrowLeft", "2"), ("Home", "4"), ("ArrowRight", "2")]:
        page.keyboard.press(key)
        expect(loss.locator(".value")).to_have_text(value)
    expect(chart(page, "Gradient norm")).to_contain_text("at step 2")
    page.keyboard.press("Escape")
    expect(loss.locator(".where, .value")).to_have_text(["at step 4", "0.5"])
    for keys, value in [(["+", "Home"], "2"), (["-", "-", "Home"], "4")]:
        for key in keys:
            page.keyboard.press(key)
        expect(loss.locator(".value")).to_have_text(value)


def test_no_view_is_wider_than_a_phone(page, views):
    page.set_viewport_size({"width": 340, "height": 700})
    for _ in views():
        assert page.evaluate("document.documentElement.scrollWidth") == 340
    assert chart(page, "Loss").locator("svg").bounding_box()["width"] > 260


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_enough_contrast(page, views, scheme):
    page.emulate_media(color_scheme=scheme)
    for _ in views():
        texts = page.evaluate(TEXT_COLORS)
        assert (luminance(texts[0][2]) < 0.5) == (scheme == "dark")
        for text, *colors in texts:
            darker, lighter = sorted(map(luminance, colors))
            assert (lighter + 0.05) / (darker + 0.05) >= 4.5, text


def test_charts_follow_a_change_of_scheme_and_of_width(page, client, new_id):
    page.goto(f"/#session={run(client, new_id(), [4, 2, 1]).id}")
    loss = chart(page, "Loss")
    eventually(page, lambda: len(trace(loss)) > 200)
    page.emulate_media(color_scheme="dark")
    eventually(page, lambda: len(trace(loss)) > 200)
    page.set_viewport_size({"width": 390, "height": 700})
    eventually(page, lambda: 150 < np.ptp(trace(loss)[:, 0]) < 220)  # Steps 1 to 3, of 0 to 3.
    assert place_of(loss, 3)[0] < 390

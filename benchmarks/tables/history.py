"""What a long history costs: for each step, in the store, and to read."""

from collections.abc import Callable
from functools import partial

import numpy as np
from playwright.sync_api import Browser, sync_playwright

from benchmarks.deployment import local
from benchmarks.peers.caller import random_arrays
from benchmarks.tables import Rows
from benchmarks.timing import interleaved_means_ms, mean_ms
from gradwire import Client, Session
from tests.support.histories import with_history
from tests.support.programs import program

_LENGTHS = [1000, 100_000, 1_000_000]
_STEPS_IN_A_TURN, _TURNS = 1000, 32  # Each session then merges its small pages twice.
_SECONDS = 1


def by_length() -> Rows:
    with (
        local() as (service, redis),
        Client(service.url) as client,
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program("chromium")) as browser,
    ):
        columns, steps = [], []
        for length in _LENGTHS:
            session = client.create(params := random_arrays("linear"), optimizer="adamw")
            losses = np.random.default_rng(0).uniform(1, 2, length).astype(np.float32)
            session.restore(with_history(session.checkpoint(), losses))
            store = redis.client()
            stored = sum(map(store.strlen, store.keys(f"*{session.id}*:history-*")))
            calls = _calls(session, length, partial(_open, browser, service.url, session.id))
            times = {f"{name}, ms": mean_ms(call, _SECONDS) for name, call in calls.items()}
            columns.append({"In the store, kB": stored / 1000} | times)
            session.load(params)
            steps.append(partial(session.update, params, random_arrays("linear"), loss=0.5))
        step_times = interleaved_means_ms(steps, _STEPS_IN_A_TURN, _TURNS)
    rows: Rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    heading = ["Steps so far", *(f"{length:,}" for length in _LENGTHS)]
    return [heading, ["A `linear` step, ms", *step_times], *rows]


def _calls(session: Session, length: int, open_page: Callable[[], None]) -> dict[str, Callable]:
    return {
        "The whole run in 1,000 points": partial(session.history, points=1000),
        "The last 1,000 steps": partial(session.history, first=length - 999, points=1000),
        "Every point that is kept": session.history,
        "A checkpoint": session.checkpoint,
        "Opening its dashboard page": open_page,
    }


def _open(browser: Browser, url: str, id: str) -> None:
    """In a new tab with an empty cache, until a curve is drawn."""
    with browser.new_page() as page:
        page.goto(f"{url}/#session={id}")
        page.wait_for_selector(".charts path[d^=M]", state="attached")

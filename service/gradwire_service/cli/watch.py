"""`gradwire watch`: a session's progress as it happens."""

import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.live import Live

from gradwire_service.cli import tables, text
from gradwire_service.cli.options import SessionId, Token, Url, connect, print_json
from gradwire_service.cli.tables import Document

if TYPE_CHECKING:
    from gradwire import Session

Reading = tuple[Document, list[dict[str, Any]]]
"""A session's description and its history."""


def watch(
    id: SessionId,
    interval: Annotated[
        float, typer.Option(min=0.05, max=86400, metavar="SECONDS", help="Time between looks.")
    ] = 1.0,
    until_step: Annotated[
        int | None, typer.Option(min=0, metavar="STEP", help="Stop once the session gets here.")
    ] = None,
    until_idle: Annotated[
        float | None,
        typer.Option(min=0, metavar="SECONDS", help="Stop once nothing has changed for this long."),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a line of JSON at each change.")
    ] = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """Follow a session's loss, rate, norms and workers, until Ctrl-C.

    On a terminal it draws curves. Elsewhere it prints a line at each change.
    """
    with connect(url, token) as client:
        readings = _follow(client.session(id), interval, until_step, until_idle)
        if sys.stdout.isatty() and not as_json:
            _draw(readings)
        else:
            _log(readings, as_json)


def _follow(
    session: "Session", interval: float, until_step: int | None, until_idle: float | None
) -> Iterator[Reading]:
    info, points, changed_at = session.settings, session.history(), time.monotonic()
    while True:
        # The history is read after the description, so it may be ahead. Show its last step, since
        # the values that are shown come from there.
        at = info["history_step" if "history_step" in info else "step"]  # 0.1.0 has only `step`.
        ahead = max(0, points[-1]["step"] - at) if points else 0
        yield {**info, "step": info["step"] + ahead, "history_step": at + ahead}, points
        if until_step is not None and info["step"] >= until_step:
            return
        if until_idle is not None and time.monotonic() - changed_at >= until_idle:
            return
        time.sleep(interval)
        before, info = info, session.info()
        if info["updated_at"] != before["updated_at"]:
            points, changed_at = session.history(), time.monotonic()


def _draw(readings: Iterator[Reading]) -> None:
    with Live(auto_refresh=False) as live:
        for session, points in readings:
            live.update(tables.progress(session, points, live.console.width), refresh=True)


def _log(readings: Iterator[Reading], as_json: bool) -> None:
    printed = None
    for session, points in readings:
        latest = {"step": session["step"], **tables.latest(points)}
        if session["history_step"] != session["step"]:
            latest["history_step"] = session["history_step"]
        roster = session.get("roster")
        awaited = tables.awaited_workers(roster) if roster else []
        if (latest, awaited) == printed:
            continue
        printed = latest, awaited
        if as_json:
            rest = {"steps_per_second": session["steps_per_second"], "roster": roster}
            print_json(latest | rest, indent=None)
        else:
            print(_line(latest, awaited), flush=True)


def _line(latest: Document, awaited: list[str]) -> str:
    words = [f"step {latest['step']}{tables.history_step_note(latest)}"]
    words += [f"{q} {text.number(latest[q])}" for q in tables.QUANTITIES if latest[q] is not None]
    if awaited:
        words.append(f"waiting for {', '.join(awaited)}")
    return text.printable("  ".join(words))

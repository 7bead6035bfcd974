"""`gradwire watch`: a session's progress as it happens."""

import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.live import Live

from gradwire_service.cli import latest, tables, text
from gradwire_service.cli.options import Owner, SessionId, Token, Url, connect, print_json
from gradwire_service.cli.tables import Document
from gradwire_service.exports.runs import NAMED, QUANTITIES

if TYPE_CHECKING:
    from gradwire import Session

Reading = tuple[Document, list[dict[str, Any]]]
"""A session's description and its history."""

_POINTS_DRAWN = 200
_REST_PER_READ = 4
"""Rest this many times as long as a read of the history took, to leave the service to training."""
_LONGEST_REST = 5.0  # A read that waited for a restart of the service was not that costly.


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
    owner: Owner = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """Follow a session's loss, rate, norms and workers, until Ctrl-C.

    On a terminal it draws curves. Elsewhere it prints a line at each change.
    """
    with connect(url, token, owner) as client:
        draws = sys.stdout.isatty() and not as_json
        resolution = _POINTS_DRAWN if draws else 2  # Even 2 has the last value of each curve.
        readings = _follow(client.session(id), resolution, interval, until_step, until_idle)
        if draws:
            _draw(readings)
        else:
            _log(readings, as_json)


def _follow(
    session: "Session",
    resolution: int,
    interval: float,
    until_step: int | None,
    until_idle: float | None,
) -> Iterator[Reading]:
    info, updated_at = session.settings, None
    while True:
        rest = interval
        if info["updated_at"] != updated_at:
            updated_at, began = info["updated_at"], time.monotonic()
            points, changed_at = session.history(points=resolution), time.monotonic()
            rest = max(interval, _REST_PER_READ * (changed_at - began))
        # The history is read after the description, so it may be ahead. Show its last step, since
        # the values that are shown come from there.
        at = latest.history_step(info)
        ahead = max(0, points[-1]["step"] - at) if points else 0
        yield {**info, "step": info["step"] + ahead, "history_step": at + ahead}, points
        if until_step is not None and info["step"] >= until_step:
            return
        if until_idle is not None and time.monotonic() - changed_at >= until_idle:
            return
        time.sleep(min(rest, max(interval, _LONGEST_REST)))
        info = session.info()


def _draw(readings: Iterator[Reading]) -> None:
    with Live(auto_refresh=False) as live:
        for session, points in readings:
            live.update(tables.progress(session, points, live.console.width), refresh=True)


def _log(readings: Iterator[Reading], as_json: bool) -> None:
    printed = None
    for session, points in readings:
        values, roster = latest.latest_values(session, points), session.get("roster")
        awaited = tables.awaited_workers(roster) if roster else []
        if (news := (session["step"], session["history_step"], values, awaited)) == printed:
            continue
        printed = news
        if as_json:
            print_json(_as_document(session, points), indent=None)
        else:
            print(_line(session, values, awaited), flush=True)


def _as_document(session: Document, points: list[dict[str, Any]]) -> Document:
    """The last update and the latest metrics, in the form of one point of the history."""
    values = latest.latest_update(points) | latest.latest_metrics(points)
    not_finite = {key: each.number for key, each in values.items() if isinstance(each.number, str)}
    finite = {key: None if key in not_finite else each.number for key, each in values.items()}
    document = {"step": session["step"], **{key: finite.get(key) for key in QUANTITIES}}
    if session["history_step"] != session["step"]:
        document["history_step"] = session["history_step"]
    if named := {key.removeprefix(NAMED): finite[key] for key in finite if key.startswith(NAMED)}:
        document["metrics"] = named
    if not_finite:
        document["not_finite"] = not_finite
    return document | {key: session.get(key) for key in ("last_loss", "steps_per_second", "roster")}


def _line(session: Document, values: dict[str, latest.Value], awaited: list[str]) -> str:
    words = [f"step {session['step']}{tables.history_step_note(session)}"]
    words += [f"{key} {value.shown(session['history_step'])}" for key, value in values.items()]
    if awaited:
        words.append(f"waiting for {', '.join(awaited)}")
    return text.printable("  ".join(words))

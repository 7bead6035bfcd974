"""Sessions as tables. Every cell passes through `plain`, so no name is read as markup."""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from gradwire_service.cli import latest, tags, text
from gradwire_service.exports.runs import Point, sent_values

Document = Mapping[str, Any]

_SETTINGS = (
    "optimizer",
    "schedule",
    "clip",
    "privacy",
    "bounds",
    "stop",
    "ema",
    "workers",
    "wire",
    "ttl_seconds",
)
_NUMERIC = {"PARAMS", "STEP", "LOSS", "STEPS/S", "GRADIENTS", "STALENESS"}
_TENSORS_SHOWN = 20


def display(renderable: RenderableType) -> None:
    """Print each row as one line, however long, so that an id can be copied or matched whole."""
    console = Console(width=100_000)
    with console.capture() as capture:
        console.print(renderable)
    print(*map(str.rstrip, capture.get().splitlines()), sep="\n", flush=True)


def plain(value: str, style: str = "") -> Text:
    return Text(text.printable(value), style)


def sessions(summaries: Sequence[Document]) -> Table:
    headers = ["SESSION", "OPTIMIZER", "WORKERS", "PARAMS", "STEP", "LOSS", "STEPS/S", "ACTIVE"]
    if any(summary.get("tags") for summary in summaries):
        headers.append("TAGS")
    rows = (
        (
            summary["id"],
            summary["optimizer"],
            summary["mode"] or text.ABSENT,
            text.count(summary["parameters"]),
            text.count(summary["step"]),
            _loss(summary, when_older="{}@{}"),  # One word, for awk.
            text.step_rate(summary),
            text.ago(text.active_at(summary)),
            tags.shown(summary.get("tags")),
        )[: len(headers)]
        for summary in summaries
    )
    if "owner" in summaries[0]:
        owned = ((each["owner"], *row) for each, row in zip(summaries, rows, strict=True))
        return _table(["OWNER", *headers], owned)
    return _table(headers, rows)


def tokens(listed: Sequence[Document]) -> Table:
    def end(at: float | None) -> str:
        return "never" if at is None else time.strftime("%Y-%m-%d %H:%M", time.localtime(at))

    rows = (
        (t["id"], t["role"], t["worker"] or "", text.ago(t["created_at"]), end(t["expires_at"]))
        for t in listed
    )
    return _table(("ID", "ROLE", "WORKER", "MADE", "EXPIRES"), rows)


def description(session: Document, points: Sequence[Point]) -> Group:
    """All that `show` prints. `points` must have the last value of each metric."""
    held = "held by the service" if session["has_params"] else "shapes only"
    now, metrics = latest.history_step(session), latest.latest_metrics(points)
    facts = [
        ("session", session["id"]),
        ("tags", tags.shown(session.get("tags"))),
        ("parameters", f"{session['parameters']:,} {session['dtype']}, {held}"),
        ("step", text.count(session["step"]) + history_step_note(session)),
        ("updates", text.count(session["updates"])),
        ("loss", _loss(session)),
        *((key, value.shown(now)) for key, value in metrics.items()),
        ("lr", _rate(session)),
        ("steps/s", text.step_rate(session)),
        ("traffic", _traffic(session)),
        ("created", text.ago(session["created_at"])),
        ("active", text.ago(text.active_at(session))),
    ]
    facts = [(name, fact) for name, fact in facts if fact]
    if status := session.get("status"):
        facts.append(("best loss", text.number(status["best_loss"])))
        facts.append(("status", status["reason"] or f"{status['steps']:,} evaluations so far"))
    settings = [(k, text.setting(session[k])) for k in _SETTINGS if session.get(k) is not None]
    if slices := session.get("slices"):
        settings.append(("shards", _shards(session["shards"], slices)))
    settings += [(f"groups.{i}", text.setting(group)) for i, group in enumerate(session["groups"])]
    settings.append(
        ("accumulate", f"{session['accumulate']} reduce={text.setting(session['reduce'])}")
    )
    return _stack(_pairs(facts), _pairs(settings), *_workers(session), _tensors(session["layout"]))


def progress(session: Document, points: Sequence[Point], width: int) -> Group:
    """What `watch` redraws."""
    heading = (
        f"{session['id']}  step {session['step']:,}{history_step_note(session)}  "
        f"{text.step_rate(session)} steps/s  "
        f"active {text.ago(text.active_at(session))}"
    )
    curves = Table.grid(Column(style="dim"), Column(justify="right"), Column(), padding=(0, 2))
    now, series = latest.history_step(session), _series(points)
    newest = latest.latest_values(session, points)
    for key in dict.fromkeys([*newest, *series]):
        value = newest[key].shown(now) if key in newest else text.ABSENT
        room = width - 17 - max(11, *map(len, [*newest, *series]))
        curve = text.sparkline(series.get(key, ()), max(10, min(room, 72)))
        curves.add_row(plain(key), plain(value), plain(curve, "cyan"))
    return _stack(plain(heading, "bold"), curves, *_workers(session))


def history_step_note(session: Document) -> str:
    """The history's step, if it differs: a resume sets it back, while `step` never goes back."""
    step = latest.history_step(session)
    return "" if step == session["step"] else f" ({step:,} in the history)"


def awaited_workers(roster: Document) -> list[str]:
    """The workers that an open round, or an ssp worker that is ahead, is waiting for."""
    is_blocked = any(member["state"] in ("waiting", "ahead") for member in roster["members"])
    unseen = [f"{roster['unseen']} not yet seen"] if is_blocked and roster["unseen"] else []
    return [*roster["waiting_for"], *unseen]


def _loss(session: Document, when_older: str = latest.WHEN_OLDER) -> str:
    loss = latest.latest_loss(session)
    return loss.shown(latest.history_step(session), when_older) if loss else text.ABSENT


def _rate(session: Document) -> str:
    """A rate that comes with the gradients, as torch's schedulers' do, overrides the schedule."""
    if (caller_lr := session.get("caller_lr")) is not None:
        return f"{text.number(caller_lr)}, set by the caller"
    return text.number(session["lr"])


def _shards(shards: int, slices: Sequence[Document]) -> str:
    """Tensors that must stay whole can make the slices uneven, or fewer than were asked for."""
    most = max(each["stop"] - each["start"] for each in slices)
    fewer = f" asked for, {len(slices)} made" * (len(slices) < shards)
    return f"{shards}{fewer}, with up to {most:,} parameters each"


def _traffic(session: Document) -> str:
    if session.get("bytes_in") is None:  # Privacy hides them, and 0.1.0 does not count them.
        return ""
    return f"{text.size(session['bytes_in'])} in, {text.size(session['bytes_out'])} out"


def _series(points: Sequence[Point]) -> dict[str, list[float]]:
    """The finite values of each curve. A stretch counts with its mean."""
    series: dict[str, list[float]] = {}
    for point in points:
        values = sent_values(point)
        if stretch := point.get("stretch"):
            values = {key: summary["mean"] for key, summary in stretch["values"].items()}
        for key, value in values.items():
            if isinstance(value, int | float):
                series.setdefault(key, []).append(value)
    return series


def _workers(session: Document) -> list[RenderableType]:
    if not (roster := session.get("roster")) or not roster["members"]:
        return []
    rows = (
        (
            member["name"],
            member["state"],
            text.count(member["step"]),
            text.count(member["gradients"]),
            text.count(member["staleness"]),
            text.ago(member["heard_at"]),
        )
        for member in roster["members"]
    )
    table = _table(("WORKER", "STATE", "STEP", "GRADIENTS", "STALENESS", "HEARD"), rows)
    names = awaited_workers(roster)
    return [table, plain(f"Waiting for {', '.join(names)}", "yellow")] if names else [table]


def _tensors(layout: Sequence[Document]) -> RenderableType:
    rows = ((tensor["name"], str(tensor["shape"])) for tensor in layout[:_TENSORS_SHOWN])
    table = _table(("TENSOR", "SHAPE"), rows)
    if (more := len(layout) - _TENSORS_SHOWN) <= 0:
        return table
    return Group(table, plain(f"and {more:,} more; --json lists all", "dim"))


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """The first column holds names, so it wraps where space is short and is never truncated."""
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column(headers[0], overflow="fold")
    for header in headers[1:]:
        table.add_column(header, justify="right" if header in _NUMERIC else "left", no_wrap=True)
    for row in rows:
        table.add_row(*map(plain, row))
    return table


def _pairs(pairs: Iterable[tuple[str, str]]) -> Table:
    table = Table.grid(Column(style="dim", min_width=11), Column(overflow="fold"), padding=(0, 2))
    for pair in pairs:
        table.add_row(*map(plain, pair))
    return table


def _stack(first: RenderableType, *rest: RenderableType) -> Group:
    return Group(first, *(part for block in rest for part in ("", block)))

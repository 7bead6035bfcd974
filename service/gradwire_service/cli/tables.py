"""Sessions as tables. Every cell passes through `plain`, so no name is read as markup."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from gradwire_service.cli import text

Document = Mapping[str, Any]

QUANTITIES = ("loss", "metric", "lr", "grad_norm", "update_norm", "staleness")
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


def sessions(summaries: Iterable[Document]) -> Table:
    headers = ("SESSION", "OPTIMIZER", "WORKERS", "PARAMS", "STEP", "LOSS", "STEPS/S", "ACTIVE")
    rows = (
        (
            summary["id"],
            summary["optimizer"],
            summary["mode"] or text.ABSENT,
            text.count(summary["parameters"]),
            text.count(summary["step"]),
            text.number(summary["loss"]),
            text.step_rate(summary),
            text.ago(summary["updated_at"]),
        )
        for summary in summaries
    )
    return _table(headers, rows)


def description(session: Document) -> Group:
    """All that `show` prints."""
    held = "held by the service" if session["has_params"] else "shapes only"
    facts = [
        ("session", session["id"]),
        ("parameters", f"{session['parameters']:,} {session['dtype']}, {held}"),
        ("step", text.count(session["step"]) + history_step_note(session)),
        ("updates", text.count(session["updates"])),
        ("loss", text.number(session["loss"])),
        ("lr", text.number(session["lr"])),
        ("steps/s", text.step_rate(session)),
        ("created", text.ago(session["created_at"])),
        ("active", text.ago(session["updated_at"])),
    ]
    if status := session.get("status"):
        facts.append(("best loss", text.number(status["best_loss"])))
        facts.append(("status", status["reason"] or f"{status['steps']:,} evaluations so far"))
    settings = [(k, text.setting(session[k])) for k in _SETTINGS if session.get(k) is not None]
    settings += [(f"groups.{i}", text.setting(group)) for i, group in enumerate(session["groups"])]
    settings.append(
        ("accumulate", f"{session['accumulate']} reduce={text.setting(session['reduce'])}")
    )
    return _stack(_pairs(facts), _pairs(settings), *_workers(session), _tensors(session["layout"]))


def progress(session: Document, points: Sequence[Document], width: int) -> Group:
    """What `watch` redraws."""
    heading = (
        f"{session['id']}  step {session['step']:,}{history_step_note(session)}  "
        f"{text.step_rate(session)} steps/s  "
        f"active {text.ago(session['updated_at'])}"
    )
    curves = Table.grid(Column(style="dim"), Column(justify="right"), Column(), padding=(0, 2))
    newest = latest(points)
    for quantity in QUANTITIES:
        if values := [point[quantity] for point in points if point[quantity] is not None]:
            curve = text.sparkline(values, max(10, min(width - 28, 72)))
            curves.add_row(quantity, plain(text.number(newest[quantity])), plain(curve, "cyan"))
    return _stack(plain(heading, "bold"), curves, *_workers(session))


def history_step_note(session: Document) -> str:
    """The history's step, if it differs: a resume sets it back, while `step` never goes back."""
    step = session.get("history_step", session["step"])
    return "" if step == session["step"] else f" ({step:,} in the history)"


def latest(points: Sequence[Document]) -> dict[str, float | None]:
    """The last metric, and the last update's quantities even if null, as after a NaN loss."""
    update = next((point for point in reversed(points) if _is_update(point)), {})
    metric = next((p["metric"] for p in reversed(points) if p["metric"] is not None), None)
    return {name: update.get(name) for name in QUANTITIES} | {"metric": metric}


def awaited_workers(roster: Document) -> list[str]:
    """The workers that an open round, or an ssp worker that is ahead, is waiting for."""
    is_blocked = any(member["state"] in ("waiting", "ahead") for member in roster["members"])
    unseen = [f"{roster['unseen']} not yet seen"] if is_blocked and roster["unseen"] else []
    return [*roster["waiting_for"], *unseen]


def _is_update(point: Document) -> bool:
    """A solver's move has no rate."""
    return point["lr"] is not None or point["update_norm"] is not None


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
    table = Table.grid(Column(style="dim", width=11), Column(overflow="fold"), padding=(0, 2))
    for pair in pairs:
        table.add_row(*map(plain, pair))
    return table


def _stack(first: RenderableType, *rest: RenderableType) -> Group:
    return Group(first, *(part for block in rest for part in ("", block)))

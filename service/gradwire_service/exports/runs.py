"""A session's history as flat rows, which every format is written from."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

Point = Mapping[str, Any]
Row = dict[str, Any]

QUANTITIES = ("loss", "metric", "lr", "grad_norm", "update_norm", "staleness")
FIRST_COLUMNS = ("step", "time", *QUANTITIES)
"""Release 0.1.0 wrote these alone, so they keep their places."""
NAMED = "metrics."
"""The prefix of a named metric's key, which keeps it apart from every other."""
_EXTENT = ("first", "last", "count")
_STATISTICS = ("mean", "min", "max", "count", "not_finite")


class Run(NamedTuple):
    """One session's history, as the protocol gives it."""

    id: str
    tags: Sequence[str] | Mapping[str, Any] | None
    points: Sequence[Point]

    def labels(self) -> Row:
        """The columns that are the same in every row."""
        if isinstance(self.tags, Mapping):
            return {"session": self.id} | {f"tags.{key}": tag for key, tag in self.tags.items()}
        return {"session": self.id} | ({"tags": self.tags} if self.tags else {})

    def rows(self) -> Iterator[Row]:
        """The columns that have a value, for each point."""
        for point in self.points:
            row = {"step": point["step"], "time": point["time"], **sent_values(point)}
            if stretch := point.get("stretch"):
                row |= {f"stretch.{key}": stretch[key] for key in _EXTENT}
                for quantity, summary in stretch["values"].items():
                    known = [key for key in _STATISTICS if summary[key] is not None]
                    row |= {f"{key}.{quantity}": summary[key] for key in known}
            yield row


def sent_values(point: Point) -> dict[str, float | str]:
    """What was sent at this step, by key. A value that is not finite is its name, such as "NaN"."""
    values = {key: value for key in QUANTITIES if (value := point[key]) is not None}
    if "metrics" in point:
        values |= {NAMED + name: value for name, value in point["metrics"].items()}
    if "not_finite" in point:
        values |= point["not_finite"]
    return values


def columns(runs: Sequence[Run]) -> list[str]:
    """Every column of these runs. `session` is among them only if there are several."""
    names: set[str] = set()
    summarized: set[str] = set()
    for run in runs:
        for point in run.points:
            names.update(point.get("metrics", ()))
            if stretch := point.get("stretch"):
                summarized.update(stretch["values"])
    named = sorted({NAMED + name for name in names} | summarized.difference(QUANTITIES))
    tags = dict.fromkeys(key for run in runs for key in run.labels() if key != "session")
    found = [*FIRST_COLUMNS, *["session"] * (len(runs) > 1), *named, *tags]
    if summarized:
        quantities = [key for key in (*QUANTITIES, *named) if key in summarized]
        found += [f"stretch.{key}" for key in _EXTENT]
        found += [f"{key}.{quantity}" for quantity in quantities for key in _STATISTICS]
    return found

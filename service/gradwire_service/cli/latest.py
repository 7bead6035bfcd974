"""The latest value of each of a session's curves, and the step that it is from."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gradwire_service.cli import text
from gradwire_service.exports.runs import NAMED, QUANTITIES, Point, sent_values

WHEN_OLDER = "{} at step {}"


class Value(NamedTuple):
    step: int
    number: float | str
    """If it is not finite, its name, such as "NaN"."""

    def shown(self, now: int, when_older: str = WHEN_OLDER) -> str:
        """It names its step unless that is `now`, so that an old value never passes for new."""
        number = text.number(self.number)
        return number if self.step == now else when_older.format(number, self.step)


def history_step(session: Mapping[str, Any]) -> int:
    """A listed session, and any from a 0.1.0 service, has only `step`."""
    return int(session.get("history_step", session["step"]))


def latest_loss(session: Mapping[str, Any]) -> Value | None:
    """The latest loss that was sent or, once a solver has finished, its best."""
    if session["loss"] is not None:
        return Value(history_step(session), session["loss"])
    return _last_sent_loss(session)


def latest_metrics(points: Sequence[Point]) -> dict[str, Value]:
    """By key: the unnamed metric, and then the named ones in order."""
    found = {
        key: Value(point["step"], number)
        for point in points
        for key, number in sent_values(point).items()
        if is_metric(key)
    }
    return dict(sorted(found.items()))


def latest_update(points: Sequence[Point]) -> dict[str, Value]:
    """What came with the last update. A solver's move has no rate."""
    for point in reversed(points):
        if point["lr"] is not None or point["update_norm"] is not None:
            sent = sent_values(point).items()
            return {key: Value(point["step"], number) for key, number in sent if not is_metric(key)}
    return {}


def latest_values(session: Mapping[str, Any], points: Sequence[Point]) -> dict[str, Value]:
    """All of the above, in the order of the history's columns."""
    found = latest_update(points) | latest_metrics(points)
    if "loss" not in found and (loss := _last_sent_loss(session)):
        found["loss"] = loss
    return {key: found[key] for key in (*QUANTITIES, *found) if key in found}


def _last_sent_loss(session: Mapping[str, Any]) -> Value | None:
    last = session.get("last_loss")
    return Value(last["step"], last["not_finite"] or last["value"]) if last else None


def is_metric(key: str) -> bool:
    return key == "metric" or key.startswith(NAMED)

"""Fits a session of `delayed_nesterov` to the number of workers that it has."""

from gradwire.adapter import Adapter
from gradwire.local_rounds.methods import DELAYED, updates_a_round


def period_of(adapter: Adapter) -> int | None:
    optimizer = adapter.session.settings["optimizer"]
    return int(optimizer["period"]) if optimizer["name"] == DELAYED else None


def buffer_share(adapter: Adapter) -> float:
    """The share of its change to an averaged tensor that a worker sends.

    Async updates add up. If N workers each moved a BatchNorm statistic all the way from a value
    that is N - 1 updates old, it would swing ever wider. This is the most that does not overshoot.
    """
    n = period_of(adapter) if adapter.is_shared else None
    if not n or adapter.session.settings["workers"]["mode"] == "sync":
        return 1.0
    return (1 - 1 / n) ** (n - 1) / n


class PeriodFollower:
    """Sets the period as workers come and go, since async workers have no `count` to take it from.

    It acts only when the number has changed, so it does not keep undoing a user's own patch.
    """

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._period: int | None = None

    def update(self) -> None:
        session, team = self._adapter.session, self._adapter.team
        info = session.info()
        if (present := period_of(self._adapter)) is None:
            return
        # A worker that is only silent still counts: a period that is too long is the safer error.
        names = {each["name"] for each in info["roster"]["members"] if each["state"] != "left"}
        starting = team.look().silent if team else []
        period = updates_a_round(len({session.worker, *names, *starting}), info["accumulate"])
        if period not in (present, self._period):
            session.patch(optimizer={"period": period})
        self._period = period

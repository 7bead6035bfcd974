"""Fits a session of `delayed_nesterov` to the number of workers that it has."""

import logging

from gradwire.adapter import Adapter
from gradwire.local_rounds.methods import DELAYED, updates_a_round
from gradwire.protocol.errors import Forbidden

_NOT_SET = (
    "The session %s has a period of %d, which a worker's token cannot change. For its present "
    "workers, its owner should call patch(optimizer={'period': %d})."
)
_log = logging.getLogger("gradwire")


def period_of(adapter: Adapter) -> int | None:
    optimizer = adapter.session.settings["optimizer"]
    return int(optimizer["period"]) if optimizer["name"] == DELAYED else None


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
            try:
                session.patch(optimizer={"period": period})
            except Forbidden:
                _log.warning(_NOT_SET, session.id, present, period)
        self._period = period

"""The gradients that are on their way into each session's open round, at this process."""

from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary, WeakValueDictionary

from gradwire_service.sessions.machine import forecast
from gradwire_service.sessions.machine.forecast import Forecast
from gradwire_service.sessions.machine.state import State

if TYPE_CHECKING:
    from gradwire_service.sessions.replica.session import HotSession
    from gradwire_service.sessions.replica.uploads import Upload


class Arriving:
    """Each worker's latest upload, for as long as something else keeps it in memory."""

    def __init__(self) -> None:
        self._uploads: WeakKeyDictionary[HotSession, WeakValueDictionary[str, Upload]]
        self._uploads = WeakKeyDictionary()

    def add(self, session: "HotSession", upload: "Upload", start: int, stop: int) -> None:
        """Note that a stretch has come, and wake its readers if that was the last of the round."""
        if upload.share and session.copy and session.state.loaded:
            by_worker = self._uploads.setdefault(session, WeakValueDictionary())
            by_worker[upload.share.arrival.worker] = upload
            if self._may_have_all(session, start, stop):
                session._wake_waiters()

    def forecast_for(
        self, session: "HotSession", state: State, start: int, stop: int
    ) -> Forecast | None:
        """The open round's forecast, if every gradient that it expects has this stretch."""
        uploads = self._to_come(session, state)
        if not all(upload.has(start, stop) for upload in uploads.values()):
            return None
        arriving = {worker: upload.share for worker, upload in uploads.items() if upload.share}
        shares = forecast.round_shares(state, arriving, session.now().steady)
        found = forecast.of_round(state, shares) if shares and uploads else None
        for upload in uploads.values():
            upload.forecast = found
        return found

    def _may_have_all(self, session: "HotSession", start: int, stop: int) -> bool:
        state = session.state
        uploads = self._to_come(session, state)
        if not all(upload.has(start, stop) for upload in uploads.values()):
            return False
        senders = uploads.keys() | {arrival.worker for arrival in state.ledger.round}
        return state.setup.policy.is_whole_round(state.ledger, senders, session.now().steady)

    def _to_come(self, session: "HotSession", state: State) -> dict[str, "Upload"]:
        """The uploads for the open round that it does not hold yet."""
        ledger = state.ledger
        held = {arrival.worker for arrival in ledger.round}
        return {
            worker: upload
            for worker, upload in self._uploads.get(session, WeakValueDictionary()).items()
            if upload.share
            and (upload.share.arrival.step, upload.epoch) == (ledger.step, ledger.epoch)
            and worker not in held
        }

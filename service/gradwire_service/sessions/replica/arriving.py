"""The gradients that are on their way into a session's open round, at this process."""

from typing import Protocol
from weakref import WeakValueDictionary

from gradwire_service.sessions.machine.forecast import Forecast, Share, of_round
from gradwire_service.sessions.machine.state import State


class Incoming(Protocol):
    """An `Upload`, as its round sees it."""

    epoch: str
    share: Share | None

    def has(self, start: int, stop: int) -> bool: ...


class Arriving:
    """Each worker's latest upload, for as long as something else keeps it in memory."""

    def __init__(self) -> None:
        self._uploads: WeakValueDictionary[str, Incoming] = WeakValueDictionary()

    def add(self, upload: Incoming) -> None:
        if upload.share:
            self._uploads[upload.share.arrival.worker] = upload

    def has_all(self, state: State, start: int, stop: int, now: float) -> bool:
        """Whether the round seems to have all its workers, and each has sent this stretch."""
        uploads, ledger = self._to_come(state), state.ledger
        if not uploads or not all(upload.has(start, stop) for upload in uploads.values()):
            return False
        senders = uploads.keys() | {arrival.worker for arrival in ledger.round}
        return state.setup.policy.is_whole_round(ledger, senders, now)

    def forecast(self, state: State) -> Forecast | None:
        """That of the round with these uploads, which keep it alive until they are committed."""
        uploads = self._to_come(state)
        shares = {worker: upload.share for worker, upload in uploads.items() if upload.share}
        return of_round(state, shares)

    def _to_come(self, state: State) -> dict[str, Incoming]:
        """The uploads for the open round that it does not hold yet."""
        ledger = state.ledger
        held = {arrival.worker for arrival in ledger.round}
        return {
            worker: upload
            for worker, upload in self._uploads.items()
            if upload.share
            and (upload.share.arrival.step, upload.epoch) == (ledger.step, ledger.epoch)
            and worker not in held
        }

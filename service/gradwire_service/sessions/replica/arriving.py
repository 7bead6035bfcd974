"""The gradients that are on their way into a session's open round, at this process."""

from typing import Protocol
from weakref import WeakValueDictionary, ref

from gradwire.protocol.spans import Spans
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
        self._latest: ref[Forecast] | None = None
        self._whole = Spans()
        """The stretches that all gradients of the latest forecast are known to have."""

    def add(self, upload: Incoming) -> None:
        if upload.share and self._uploads.get(worker := upload.share.arrival.worker) is not upload:
            self._uploads[worker], self._latest = upload, None

    def has_all(self, state: State, start: int, stop: int, now: float) -> bool:
        """Whether the round seems to have all its workers, and each has sent this stretch."""
        uploads, ledger = self._to_come(state), state.ledger
        if not uploads or not all(upload.has(start, stop) for upload in uploads.values()):
            return False
        senders = uploads.keys() | {arrival.worker for arrival in ledger.round}
        return state.setup.policy.is_whole_round(ledger, senders, now)

    def forecast(self, state: State, start: int, stop: int, now: float) -> Forecast | None:
        """That of the round with these uploads, if each has sent this stretch.

        Every worker asks for the same stretch, so only the first of them looks at all the uploads.
        """
        latest = self._latest() if self._latest else None
        if (
            latest
            and not self._whole.missing(start, stop)
            and latest in state.tensors.forecasts.values()
        ):
            return latest
        if not self.has_all(state, start, stop, now):
            return None
        shares = {worker: each.share for worker, each in self._to_come(state).items() if each.share}
        if (forecast := of_round(state, shares)) is None:
            return None
        if forecast is not latest:
            self._latest, self._whole = ref(forecast), Spans()
        self._whole.add(start, stop)
        return forecast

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

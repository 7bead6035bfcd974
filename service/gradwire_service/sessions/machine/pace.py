"""How fast a session steps while it runs. A pause is no part of that."""

from gradwire_service.sessions.records.base import Event
from gradwire_service.sessions.records.ledger import Ledger
from gradwire_service.sessions.records.team import Member

_SHORTEST_PAUSE_SECONDS, _STEPS_IN_A_PAUSE = 1, 10


def note_step(ledger: Ledger, event: Event, sender: Member | None) -> None:
    """`sender` is the one caller whose gradient made the step, as it was before that."""
    since, steps, now, usual = ledger.stepped_at, 1, event.time, ledger.seconds_per_step
    ledger.stepped_at = now
    if since is None:
        return
    if sender and sender.latest and sender.receipt:
        # Workers that do not wait for each other may come in bursts, but each keeps its own pace.
        since, steps = sender.latest.time, max(event.step - sender.receipt.step, 1)
    if since < ledger.resumed_at <= now:
        return
    seconds = max(now - since, 0.0) / steps
    if not usual or (usual > _STEPS_IN_A_PAUSE * seconds and usual > _SHORTEST_PAUSE_SECONDS):
        ledger.seconds_per_step = seconds  # All that was measured before was a pause.
    elif seconds > _STEPS_IN_A_PAUSE * usual and seconds > _SHORTEST_PAUSE_SECONDS:
        ledger.seconds_per_step, ledger.resumed_at = None, now
    else:
        ledger.seconds_per_step = 0.9 * usual + 0.1 * seconds

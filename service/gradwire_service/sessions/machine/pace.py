"""How fast a session steps while it runs. A pause is no part of that, unless it keeps coming."""

from gradwire_service.sessions.records.base import Event
from gradwire_service.sessions.records.ledger import Ledger, Pause
from gradwire_service.sessions.records.team import Member

_SHORTEST_PAUSE_SECONDS, _STEPS_IN_A_PAUSE = 1, 10
_LONGEST_RECURRING_SECONDS, _LIKENESS = 60, 3


def note_step(ledger: Ledger, event: Event, sender: Member | None) -> None:
    """`sender` is the one caller whose gradient made the step, as it was before that."""
    since, steps, now = ledger.stepped_at, 1, event.time
    usual, pause, ledger.stepped_at = ledger.seconds_per_step, ledger.pause, now
    if since is None:
        return
    if sender and sender.latest and sender.receipt:
        # Workers that do not wait for each other may come in bursts, but each keeps its own pace.
        since, steps = sender.latest.time, max(event.step - sender.receipt.step, 1)
    seconds = max(now - since, 0.0) / steps
    if pause and pause.ended_at <= now:
        is_in_burst = since - pause.ended_at < pause.seconds
        if since < pause.ended_at:  # Another worker is back from the same pause.
            return
        if is_in_burst and _repeats(pause, seconds):  # As when a data loader sets the pace.
            ledger.seconds_per_step = (now - pause.ended_at) / max(event.step - pause.step, 1)
            ledger.pause = Pause(seconds, now, event.step, recurs=True)
            return
        if is_in_burst and pause.recurs and seconds < pause.seconds:
            return
    if not usual or _is_pause(usual, beside=seconds):
        ledger.seconds_per_step = seconds
    elif _is_pause(seconds, beside=usual):
        ledger.seconds_per_step, ledger.pause = None, Pause(seconds, now, event.step)
    else:
        ledger.seconds_per_step = 0.9 * usual + 0.1 * seconds


def _is_pause(seconds: float, beside: float) -> bool:
    return seconds > _SHORTEST_PAUSE_SECONDS and seconds > _STEPS_IN_A_PAUSE * beside


def _repeats(pause: Pause, seconds: float) -> bool:
    longest = min(_LIKENESS * pause.seconds, _LONGEST_RECURRING_SECONDS)
    return pause.seconds / _LIKENESS < seconds < longest

"""The first state of a session that goes on under another owner or id, and where it came from."""

from typing import NamedTuple

from msgspec.structs import replace

from gradwire_service.sessions.machine.apply import remember_key
from gradwire_service.sessions.machine.lifecycle import as_new_session
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.records.repeats import Repeats, RequestKey

_ROUTE = "reassign_session"
_ASKED = "reassigned"
"""The route under which callers' own keys are kept, apart from the notes."""
_KEPT = (
    *("created_at", "stepped_at", "seconds_per_step", "pause", "copied_settings"),
    *("stamps", "first_stamps", "lineage", "replaced_at", "keys", "repeats", "skipped_reports"),
    *("members", "first_heard_at", "team", "roll"),
)
"""A fork starts these afresh. Here its callers go on, so that even their resends count once."""


class Source(NamedTuple):
    """The journal that a session was copied from, and its head at that time."""

    epoch: str
    number: int
    commit: str


def moved(
    state: State, name: str, number: int, epoch: str, now: float, request: RequestKey | None = None
) -> State:
    """`state` is at record `number` of the session that `name` stands for.

    The source is noted as an Idempotency-Key is, which needs no new format. Only the latest move's
    is kept, since that alone says whether the state is still a mere copy.
    """
    new, kept = as_new_session(state, epoch, now), {n: getattr(state.ledger, n) for n in _KEPT}
    new = new._replace(ledger=(ledger := replace(new.ledger, **kept)))
    ledger.keys = [key for key in ledger.keys if RequestKey.read(key).route != _ROUTE]
    ledger.repeats = Repeats(
        {r: keys for r, keys in ledger.repeats.by_route.items() if r != _ROUTE}
    )
    note = f"{epoch} {state.ledger.epoch} {number} {state.commit}"
    remember_key(new, RequestKey(_ROUTE, name, note).text)
    if request:
        remember_key(new, request._replace(route=_ASKED).text)
    return new


def was_moved_by(state: State, request: RequestKey | None) -> bool:
    """A move keeps `created_at`, so only its key tells a late copy from a second move."""
    return bool(request and state.ledger.repeats.first_reply(request._replace(route=_ASKED)))


def is_moved(state: State) -> bool:
    return any(source_of(state, name) for name in state.ledger.repeats.by_route.get(_ROUTE, ()))


def source_of(state: State, name: str) -> Source | None:
    """None unless a move from `name` made this very session. A backup brings old notes along."""
    first = state.ledger.repeats.by_route.get(_ROUTE, {}).get(name)
    if not (first and first.digest.startswith(f"{state.ledger.epoch} ")):
        return None
    _, epoch, number, commit = first.digest.split()
    return Source(epoch, int(number), commit)

"""How a session is shown to its callers. None of it needs the tensors."""

from typing import Any

import msgspec

from gradwire_service.sessions import events, history
from gradwire_service.sessions.events import Event
from gradwire_service.sessions.repeats import FirstReply
from gradwire_service.sessions.roster import Roster
from gradwire_service.sessions.state import State
from gradwire_service.store import Listing

Document = dict[str, Any]


def summary(state: State) -> Document:
    setup, ledger = state.setup, state.ledger
    return {
        "optimizer": setup.settings.optimizer.name,
        "mode": setup.mode,
        "dtype": setup.dtype_name,
        "parameters": setup.layout.size,
        "step": ledger.step,
        "loss": ledger.history.latest and ledger.history.latest.loss,
        "steps_per_second": _per_second(ledger.seconds_per_step),
        "created_at": ledger.created_at,
        "updated_at": ledger.updated_at,
    }


def listing(state: State, event: Event | None = None) -> Listing:
    """The session's line in the list, as it will be once `event` is applied."""
    shown, ttl = summary(state), state.setup.settings.ttl_seconds
    if event:
        shown["step"], shown["updated_at"] = event.step, event.time
    if isinstance(event, events.Stepped | events.Closed):
        shown["steps_per_second"] = _per_second(state.ledger.pace_at(event.time))
        if event.outcome and event.outcome.result == "updated":
            shown["loss"] = event.outcome.loss
    elif isinstance(event, events.Changed):
        shown["optimizer"], ttl = event.settings["optimizer"]["name"], event.settings["ttl_seconds"]
    return Listing(msgspec.json.encode(shown), ttl)


def describe(id: str, state: State, first: FirstReply | None = None) -> Document:
    """For a resend, `first` has the place that its request led to."""
    setup, ledger, workers = state.setup, state.ledger, state.setup.settings.workers
    layout = setup.layout
    tensors = zip(layout.names, layout.shapes, layout.offsets.tolist(), strict=True)
    return {
        "id": id,
        **summary(state),
        **setup.shown_settings,
        "layout": [{"name": n, "shape": shape, "offset": offset} for n, shape, offset in tensors],
        "ordered": setup.ordered,
        "has_params": ledger.has_params,
        "stamp": ledger.stamp,
        "updates": ledger.updates,
        "accumulated": ledger.window.count,
        "history_step": ledger.history_step,
        "settings_digest": setup.settings_digest,
        "lr": state.lr,
        "previews": setup.previews,
        "roster": workers and _roster(state, Roster(ledger, workers, state.now)),
        **(first.fields if first else {}),
    }


def points(state: State) -> list[Document]:
    merged = history.merge(state.ledger.history, state.ledger.metrics)
    shown = [name for name in history.Point.__struct_fields__ if name != "updates"]
    return [{name: getattr(point, name) for name in shown} for point in merged]


def _per_second(seconds: float | None) -> float | None:
    return 1 / seconds if seconds else None


def _roster(state: State, roster: Roster) -> Document:
    ahead, slowest = roster.ahead()
    members = [
        {
            "name": name,
            "step": member.latest and member.latest.step,
            "gradients": member.gradients,
            "staleness": member.latest and member.latest.staleness,
            "heard_at": member.heard_at,
            "state": "ahead" if name in ahead else roster.state(member),
        }
        for name, member in sorted(state.ledger.members.items())
    ]
    return {"members": members, "waiting_for": slowest or roster.missing(), "unseen": roster.unseen}

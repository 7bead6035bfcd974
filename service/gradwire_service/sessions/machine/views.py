"""How a session is shown to its callers. None of it needs the tensors."""

from typing import Any

from gradwire_service.sessions.machine import recording, window
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.machine.workers.roster import Roster
from gradwire_service.sessions.records.repeats import FirstReply

Document = dict[str, Any]


def summary(state: State) -> Document:
    setup, ledger = state.setup, state.ledger
    loss, last = ledger.history.latest and ledger.history.latest.loss, recording.last_loss(ledger)
    if ledger.descent and ledger.descent.ending:  # The session has gone back to its best point.
        loss = best_loss(state)
    shown: Document = {
        "optimizer": setup.settings.optimizer.name,
        "mode": setup.mode,
        "dtype": setup.dtype_name,
        "parameters": setup.layout.size,
        "step": ledger.step,
        "loss": loss,
        "last_loss": last
        and {"step": last.step, "value": last.loss, "not_finite": last.not_finite},
        "steps_per_second": 1 / ledger.seconds_per_step if ledger.seconds_per_step else None,
        "created_at": ledger.created_at,
        "updated_at": ledger.updated_at,
        "stepped_at": ledger.stepped_at,
        "round_began_at": ledger.round[0].time if ledger.round else None,
        "tags": setup.settings.tags,
    }
    return shown | {"status": _status(state)} if ledger.descent and setup.goal else shown


def describe(state: State, now: float, first: FirstReply | None = None) -> Document:
    """For a resend, `first` says where the session stood when the request first acted."""
    setup, ledger, workers = state.setup, state.ledger, state.setup.settings.workers
    layout = setup.layout
    tensors = zip(layout.names, layout.shapes, layout.offsets.tolist(), strict=True)
    return {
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
        "caller_lr": _caller_lr(state),
        "takes_lr": _takes_lr(state),
        "lr_is_unused": setup.lr_is_unused,
        "previews": setup.duplex == "deltas",
        "duplex": setup.duplex,
        **setup.shown_slices,
        "roster": workers and _roster(state, setup.policy.roster(ledger, now)),
        **({"privacy_spent": setup.privacy.spent(ledger)} if setup.privacy else {}),
        **(first.fields if first else {}),
    }


def replacement(state: State) -> Document:
    """Goes with the parameters, so that a caller can tell if its rounding error still holds."""
    step = state.ledger.replaced_at
    return {"replaced_at": step} if step and state.setup.wiring.up else {}


def ending(state: State) -> Document:
    """Whether a session that has a goal is done, and if so why."""
    if (descent := state.ledger.descent) and (end := descent.ending):
        return {"done": True, "converged": end.converged, "reason": end.reason}
    return {"done": False} if descent or state.goal.follows_every_step else {}


def best_loss(state: State) -> float | None:
    """With the caller's own sign."""
    loss = state.ledger.descent.best_loss if state.ledger.descent else None
    return None if loss is None else state.goal.objective.sign * loss


def _caller_lr(state: State) -> float | None:
    """The rate that the gradients of the open round, or else of the last step, came with."""
    answered = [m for m in state.ledger.members.values() if m.latest and m.receipt]
    step = max((m.receipt.step for m in answered if m.receipt and m.receipt.applied), default=None)
    used = [m.latest for m in answered if m.latest and m.receipt and m.receipt.step == step]
    arrivals = state.ledger.round_in_order() or sorted(used, key=lambda each: each.worker)
    options = window.options_for(state, arrivals) if arrivals else []
    return options[-1].get("lr") if options else None


def _takes_lr(state: State) -> bool:
    """`newton` has a solver too, but uses it only if the steps bring a loss."""
    goal, latest = state.setup.goal, state.ledger.history.latest
    return not (goal and goal.solver and (goal.needs_solver or (latest and latest.lr is None)))


def _status(state: State) -> Document:
    assert state.ledger.descent
    status = {"steps": state.ledger.descent.steps, "best_loss": best_loss(state)}
    return status | {"converged": None, "reason": None} | ending(state)


def _roster(state: State, roster: Roster) -> Document:
    ahead, awaited = state.setup.policy.awaited(roster)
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
    return {"members": members, "waiting_for": awaited, "unseen": roster.unseen}

"""What comes of gradients that join the window: nothing yet, an update, a drop or a restart."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradwire.protocol.errors import Invalid, quoted
from gradwire_service.optim.schedule import finite
from gradwire_service.sessions.events import Arrival, Outcome, Terms
from gradwire_service.sessions.norms import Norm, clip_factor
from gradwire_service.sessions.state import State
from gradwire_service.sessions.update import Update
from gradwire_service.sessions.vectors import Vector

_RESTARTED = "The hunt's probe is over, and the parameters are back at the start."


class Verdict(NamedTuple):
    outcome: Outcome | None
    worked_out: Update | Vector | None = None


def terms_for(state: State, options: list[dict[str, Any]], norm: float, lossy: bool) -> Terms:
    """`norm` is the gradient's, after any clip by value."""
    setup, ledger = state.setup, state.ledger
    schedule, lr = setup.settings.schedule, setup.settings.optimizer.lr
    rates = [state.lr]
    if len(setup.rules) > 1:
        factor = schedule.factor(lr, ledger.updates, ledger.progress)
        rates = [rates[0] if rule.lr == lr else finite(rule.lr * factor) for rule in setup.rules]
    if len(options) not in (0, len(rates)):
        raise Invalid("The groups changed after a gradient came with options for each.")
    if options:
        rates = [own.get("lr", rate) for own, rate in zip(options, rates, strict=True)]
    lossy = lossy and setup.gives_deltas and setup.wire is not None
    return Terms(rates, clip_factor(setup, norm), options, lossy)


def decide(
    state: State,
    arrivals: Sequence[Arrival],
    gradients: Sequence[Vector],
    known_norm: float | None = None,
    begun: Update | None = None,
) -> Verdict:
    """`known_norm` is that of a lone gradient, and `begun` its preview so far, on this state."""
    setup, ledger = state.setup, state.ledger
    schedule, lr = setup.settings.schedule, setup.settings.optimizer.lr
    window = ledger.window.plus(arrivals)
    full = window.count >= setup.settings.accumulate
    try:
        if any(arrival.diverged for arrival in arrivals):
            raise Invalid("A gradient or its loss is not finite.")
        if full and not window.weight:
            return Verdict(Outcome("dropped", ledger.progress, reason="The weights add up to 0."))
        combined = state.tensors.combine(ledger.window, arrivals, gradients, full)
        norm = known_norm if combined is gradients[0] else None
        if (norm := Norm(setup, combined.packed).finish() if norm is None else norm) == math.inf:
            raise Invalid(
                f"The weighted gradient of {quoted(combined.first_non_finite())} overflows."
            )
        if not full:
            return Verdict(None, combined)
        progress, restart = schedule.after_update(ledger.progress, window.loss, False, lr)
        if restart:
            return Verdict(Outcome("restarted", progress, loss=window.loss, reason=_RESTARTED))
        options = ledger.annex.roll.options_for(arrivals)
        lossy = any(g.coded for g in gradients) and not combined.packed.selection.rows
        update, damping = work_out(state, combined, options, norm, lossy, begun)
    except Invalid as error:
        if state.probing:
            progress, _ = schedule.after_update(ledger.progress, window.loss, True, lr)
            return Verdict(Outcome("restarted", progress, reason=f"{error.detail} {_RESTARTED}"))
        if setup.mode != "sync" and not ledger.window.count:
            raise  # The fault is this gradient's alone.
        reason = f"{error.detail} The gradients gathered for this update were dropped."
        return Verdict(Outcome("dropped", ledger.progress, reason=reason))
    norms = norm, update.norm
    return Verdict(Outcome("updated", progress, update.terms, window.loss, *norms, damping), update)


def work_out(
    state: State,
    gradient: Vector,
    options: list[dict[str, Any]],
    norm: float,
    lossy: bool,
    begun: Update | None = None,
) -> tuple[Update, float | None]:
    """The whole update and any damping that it took. Raises `Invalid` if it is not finite."""
    setup = state.setup
    if setup.needs_hessian and gradient.hessian is None:
        raise Invalid("The optimizer changed to newton after a gradient came with no hessian.")
    if setup.clip_norm is not None and setup.clip_value is not None:
        norm = Norm(setup, gradient.packed, setup.clip_value).finish()
    terms = terms_for(state, options, norm, lossy)
    goes_on = begun and begun.gradient is gradient and begun.terms == terms
    update = begun if begun and goes_on else state.tensors.update(gradient, terms)
    damping = update.solve()
    update.finish()
    if not update.finite:
        place = int(np.argmax(abs(gradient.packed.values)))
        culprit = update.deltas.first_non_finite() or gradient.packed.selection.name_at(place)
        narrowest = "the wire" if terms.lossy else setup.dtype_name
        raise Invalid(
            f"This update would make the state or parameters of {quoted(culprit)} overflow "
            f"{narrowest}. Scale the gradient down, clip it, or lower lr."
        )
    return update, damping

"""What a gradient must be to enter a session. A bad one is refused before it can harm another."""

import math
import time

from gradwire.protocol.errors import Conflict, Invalid, StepConflict, quoted
from gradwire.protocol.layout import Selection
from gradwire_service.optim import EXTRAS
from gradwire_service.sessions import arithmetic, outcomes
from gradwire_service.sessions.events import Arrival
from gradwire_service.sessions.limits import Limits
from gradwire_service.sessions.names import is_unique_name
from gradwire_service.sessions.repeats import FirstReply
from gradwire_service.sessions.requests import Received, StepFields
from gradwire_service.sessions.session import lost_data
from gradwire_service.sessions.settings import Workers
from gradwire_service.sessions.setup import Setup
from gradwire_service.sessions.state import State
from gradwire_service.sessions.threads import offload

# By the bytes in a value: past this, a square may overflow.
_SUSPICIOUS_SIZE = {4: 1e15, 8: 1e140}
_VARIANCES = ("var", "variance")  # How torch, Keras and Flax end the names of BatchNorm's.


def place_of(
    state: State, fields: StepFields, first: FirstReply | None, limits: Limits
) -> tuple[str, int]:
    """Who is calling and from which step, once that is known to be on this session's history.

    `first` is what this request's Idempotency-Key was answered before, if anything.
    """
    ledger, worker, step = state.ledger, "", fields.step
    if fields.stamp and not is_unique_name(fields.stamp):
        raise Invalid(f"stamp {quoted(fields.stamp)} is from no reply. Send the last reply's.")
    if step is None and fields.stamp and (step := ledger.step_of(fields.stamp)) is None:
        raise Invalid(
            f"stamp {quoted(fields.stamp)} came without step, and is from none of this session's "
            "recent replies. Send both from the last reply, and send step even when it is 0."
        )
    if state.setup.mode:
        if fields.worker is None or step is None:
            raise Invalid("This session has workers, so each step needs its worker and its step.")
        limits.check("max_name_length", len(worker := fields.worker), "The worker's name")
    elif step is None and fields.worker is not None:
        raise Invalid(
            "This step names a worker, but the session has no workers, so each caller would miss "
            "the others' deltas. Create it with workers; or for one caller, send step too."
        )
    if step is None:
        return worker, first.step - 1 if first else ledger.step
    if step < ledger.lost_at or (fields.stamp and ledger.contradicts(step, fields.stamp)):
        raise lost_data()
    if step > ledger.step:
        raise StepConflict(
            f"step {step} is ahead of the session, which is at step {ledger.step}. Send the step "
            "of the last reply. If that is what this was, the store has lost data.",
            step=ledger.step,
        )
    return worker, step


async def arrival_of(
    state: State, fields: StepFields, gradient: Received, worker: str, step: int, upload: str | None
) -> Arrival:
    setup, ledger, loss = state.setup, state.ledger, fields.loss
    arrival = Arrival(worker, step, gradient.fingerprint, time.time(), upload, fields.weight)
    arrival.loss = loss if loss is not None and math.isfinite(loss) else None
    arrival.options = setup.options_by_rule(fields)
    rules = setup.rules_with(arrival.options)
    schedule, probing = setup.settings.schedule, state.probing
    if not ledger.has_params and (
        setup.mode or probing or any(rules[group].needs_params for group in setup.used)
    ):
        need = (
            "Workers need" if setup.mode else "The hunt needs" if probing else "This update needs"
        )
        raise Conflict(
            f"{need} the parameters, as weight decay does, and this session has only their shapes. "
            "PUT its params first."
        )
    if loss is None and schedule.needs_loss(ledger.progress):
        raise Invalid(f"The {schedule.name} schedule needs a loss with each step.")
    if (workers := setup.settings.workers) and not setup.gives_deltas:
        arrival.staleness = ledger.staleness(step, setup.settings.accumulate)
        arrival.scale = workers.scale(arrival.staleness)

    vector, selection = gradient.vector, gradient.vector.packed.selection
    if vector.hessian is not None and not setup.needs_hessian:
        raise Invalid(
            f"{setup.settings.optimizer.name} does not use a hessian. Leave it out, or use newton."
        )
    if vector.coded and setup.has_averages:
        _refuse_rounded_variances(setup, selection)
    if probing and (
        arrival.loss is None or gradient.norm == math.inf or not len(selection.tensors)
    ):
        arrival.diverged = True
        return arrival
    if not len(selection.tensors):
        raise Invalid("grads holds no gradient. Send at least one tensor that is not null.")
    if gradient.norm == math.inf:
        narrowest = "the wire" if vector.coded else setup.dtype_name
        raise Invalid(
            f"The gradient of {quoted(vector.first_non_finite())} holds NaN, null, infinity or a "
            f"value too large for {narrowest}. Send finite numbers, or leave the tensor out."
        )
    if setup.needs_hessian:
        await offload(setup.hessian_bytes, EXTRAS["hessian"].check, vector.hessian)
    if probing or setup.mode == "sync" or setup.settings.accumulate > 1 or ledger.window.count:
        await _try_alone(state, arrival, gradient)
    return arrival


def too_late(state: State, workers: Workers, arrival: Arrival, stamp: str | None) -> str | None:
    """Why a worker's gradient cannot be used, if it cannot."""
    ledger, bound = state.ledger, workers.max_staleness
    if arrival.step < ledger.replaced_at:
        return "This gradient is from before the parameters were replaced or a worker was dropped."
    if workers.mode == "sync" and arrival.step < ledger.step:
        return f"The round of step {arrival.step} closed before this gradient came."
    if bound is not None and (arrival.staleness or 0) > bound:
        return f"This gradient is {arrival.staleness} updates old, and max_staleness is {bound}."
    if stamp and ledger.holds(arrival.step, stamp) is None:
        return "This gradient is too old to tell whether the store has lost data since its step."
    return None


def _refuse_rounded_variances(setup: Setup, selection: Selection) -> None:
    for tensor in selection.tensors[setup.averaged[selection.tensors]].tolist():
        if (name := setup.layout.names[tensor]).lower().endswith(_VARIANCES):
            raise Invalid(
                f"The wire's rounding could take the averaged variance {quoted(name)} below zero. "
                "Send this step as safetensors or JSON, or skip that tensor."
            )


async def _try_alone(state: State, arrival: Arrival, gradient: Received) -> None:
    """Find now what would otherwise cost a whole round, window or probe."""
    setup, vector = state.setup, gradient.vector
    if arrival.options or (vector.packed.selection.rows and not setup.elementwise):
        terms = outcomes.terms_for(state, arrival.options, 0.0, False)
        state.tensors.update(vector, terms)  # Refuses options or rows that a rule cannot take.
    weight = arrival.weight if setup.settings.reduce == "sum" else 1.0
    options = [
        abs(v) for own in arrival.options for v in own.values() if isinstance(v, float | int)
    ]
    size = max(1.0, gradient.norm * weight) * max([1.0, *options])

    def work_out() -> None:
        weighted = arithmetic.weighted_sum([arithmetic.Term(vector, weight)])
        outcomes.work_out(state, weighted, arrival.options, gradient.norm * weight, False)

    if size > _SUSPICIOUS_SIZE[setup.layout.dtype.itemsize] and not state.probing:
        await offload(state.effort(vector.packed.values.nbytes), work_out)

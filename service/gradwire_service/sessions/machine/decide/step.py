"""A step: is its gradient a resend or new, may it go in, and what is its caller told."""

import math
import re
from typing import Literal

import numpy as np
from msgspec.structs import replace

from gradwire.protocol.errors import (
    Conflict,
    Invalid,
    PartsMissing,
    StepConflict,
    Unavailable,
    WorkersMissing,
    quoted,
)
from gradwire_service.optim import EXTRAS, RULES
from gradwire_service.sessions.arrays.vectors import Vector
from gradwire_service.sessions.config.rules import options_by_rule
from gradwire_service.sessions.machine import descending, outcome, views
from gradwire_service.sessions.machine.commands import (
    Acknowledgement,
    Answer,
    Commit,
    Decision,
    Gradient,
    Now,
    Step,
    StepResult,
    Wait,
)
from gradwire_service.sessions.machine.decide import rounds, team
from gradwire_service.sessions.machine.decide.edits import lost_data
from gradwire_service.sessions.machine.preview import Preview
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.machine.workers.policy import Apply, Blocked, Decline, Hold
from gradwire_service.sessions.records import events
from gradwire_service.sessions.records.base import Event, NotFinite
from gradwire_service.sessions.records.history import not_finite
from gradwire_service.sessions.records.steps import Arrival, Receipt
from gradwire_service.sessions.records.team import Member

_IS_STAMP = re.compile("[0-9a-f]{16}").fullmatch
_FIRST_STANDS = "This worker has already sent a gradient at this step or a later one."
_LEFT = "This worker left while its gradient waited."
_MUST_WAIT = "Only a step of workers in population or async mode can do without waiting."


def decide(state: State, command: Step, now: Now) -> Decision:
    ledger, policy, stamp = state.ledger, state.setup.policy, command.fields.stamp
    if not (command.fields.wait or policy.lets_senders_go):
        raise Invalid(_MUST_WAIT)
    earlier_reply = ledger.repeats.first_reply(command.key)
    worker, step = _position(
        state, command, earlier_reply.step - 1 if earlier_reply else ledger.step
    )
    member = ledger.members.get(worker)
    if member and member.latest and _is_resend(command, step, member.latest):
        return _answer(state, command, member, member.latest.step, now)
    if command.is_stored and not worker and ledger.step > max(step + 1, ledger.lost_at):
        # A second caller has stepped before this one's deltas could be read from the slices.
        return _with_params(state, Receipt(step + 1, True))
    if command.fingerprint is None:
        raise PartsMissing("This upload is gone. Send the step again, with a new upload id.")
    if receipt := policy.bring_up_to_date(ledger, step, stamp, is_resend=bool(earlier_reply)):
        return _with_params(state, receipt)
    if worker and member and member.latest and step <= member.latest.step:
        return _answer(state, command, member, step, now, superseded=True)
    if member and member.left and command.waited:  # Applying it would undo the leaving.
        return _with_params(state, Receipt(step, False, reason=_LEFT))
    if (gradient := command.gradient) is None:
        raise Unavailable("The round no longer holds this gradient. Send it again.")

    arrival = _checked_arrival(state, command, gradient, worker, step, now)
    if ledger.round and policy.is_round_overdue(ledger, now.steady):
        return rounds.close(state, now)
    if command.replaced_at is not None:
        ledger = replace(ledger, replaced_at=command.replaced_at)
    placement = policy.place(ledger, arrival, stamp, now.steady)
    if isinstance(placement, Decline) and not placement.is_stored:
        receipt = Receipt(ledger.step, False, reason=placement.reason)
        return _with_params(state, receipt) if command.fields.wait else _acknowledge(state, receipt)
    gets_params = isinstance(placement, Decline) or not policy.gives_deltas
    reply_bytes = state.setup.layout.nbytes if gets_params and command.fields.wait else 0
    if worker and (joining := team.admit_worker(state, worker, command.limits, now)):
        then = replace(command, replaced_at=ledger.replaced_at)
        return replace(joining, then=then, reply_bytes=reply_bytes)
    event: Event
    match placement:
        case Apply():
            return _commit_update(state, command, gradient, placement)
        case Blocked():
            return _wait_for(state, command, placement, now, needs_gradient=True)
        case Hold(arrival):
            event = events.Contributed(arrival, step=ledger.step, time=now.wall)
            event.vector = None if arrival.diverged else gradient.vector
            event.not_finite = _loss_left_out(state, command, arrival)
        case Decline(arrival, reason):
            event = events.Declined(arrival, reason, step=ledger.step, time=now.wall)
    event.key = command.key and command.key.text
    return Commit(event, then=_once_stored(command, arrival), reply_bytes=reply_bytes)


def _position(state: State, command: Step, default_step: int) -> tuple[str, int]:
    """Who is calling and from which step, once that is known to be on this session's history."""
    ledger, step, stamp = state.ledger, command.fields.step, command.fields.stamp
    if stamp and not _IS_STAMP(stamp):
        raise Invalid(f"stamp {quoted(stamp)} is from no reply. Send the last reply's.")
    if step is None and stamp and (step := ledger.step_of(stamp)) is None:
        raise Invalid(
            f"stamp {quoted(stamp)} came without step, and is from none of this session's "
            "recent replies. Send both from the last reply, and send step even when it is 0."
        )
    worker = state.setup.policy.caller(command.fields.worker, step)
    command.limits.check("max_name_length", len(worker), "The worker's name")
    if step is None:
        return worker, default_step
    if step < ledger.lost_at or (stamp and ledger.contradicts(step, stamp)):
        raise lost_data()
    if step > ledger.step:
        raise StepConflict(
            f"step {step} is ahead of the session, which is at step {ledger.step}. Send the step "
            "of the last reply. If that is what this was, the store has lost data.",
            step=ledger.step,
        )
    return worker, step


def _is_resend(command: Step, step: int, latest: Arrival) -> bool:
    if command.upload is not None and command.upload == latest.upload:
        return True
    return latest.step == step and latest.fingerprint == command.fingerprint


def _checked_arrival(
    state: State, command: Step, gradient: Gradient, worker: str, step: int, now: Now
) -> Arrival:
    """Refuse a bad gradient here, before it can spoil an update that others share."""
    setup, ledger, search, fields = state.setup, state.ledger, state.search, command.fields
    options = options_by_rule(fields, setup.settings.groups, setup.rules)
    rules, schedule = setup.rules_with(options), setup.settings.schedule
    if not ledger.has_params and (
        worker or search or setup.bounding or any(rules[g].needs_params for g in setup.used_groups)
    ):
        need = "Workers need" if worker else f"The {search.name} needs" if search else ""
        need = "bounds need" if setup.bounding else need
        raise Conflict(
            f"{need or 'This update needs'} the parameters, as weight decay does, and this session "
            "has only their shapes. PUT its params first."
        )
    if fields.loss is None and schedule.needs_loss(ledger.progress):
        raise Invalid(f"The {schedule.name} schedule needs a loss with each step.")
    vector, selection = gradient.vector, gradient.vector.packed.selection
    for name in vector.extras:
        if name not in setup.extras:
            users = " or ".join(n for n, rule in RULES.items() if EXTRAS[name] in rule.extras)
            unused = f"{setup.settings.optimizer.name} does not use a {name}"
            raise Invalid(f"{unused}. Leave it out, or use {users}.")
    setup.wiring.refuse_rounded_variances(vector)
    loss = fields.loss if fields.loss is not None and math.isfinite(fields.loss) else None
    is_empty = not len(selection.tensors)
    if setup.goal and descending.check_step(state, fields.loss, options):
        extras = (np.isfinite(extra).all() for extra in vector.extras.values())
        diverged = loss is None or gradient.norm == math.inf or not all(extras)
    else:
        diverged = bool(search) and (loss is None or gradient.norm == math.inf or is_empty)
    arrival = Arrival(
        *(worker, step, gradient.fingerprint, now.wall, command.upload, fields.weight),
        loss=loss,
        diverged=diverged,
        options=options,
    )
    if setup.privacy:
        arrival = setup.privacy.admitted(arrival)
    if arrival.diverged:
        return arrival
    if is_empty:
        raise Invalid("grads holds no gradient. Send at least one tensor that is not null.")
    if gradient.norm == math.inf:
        narrowest = "the wire" if vector.coded else setup.dtype_name
        culprit = gradient.culprit or vector.first_non_finite()
        raise Invalid(
            f"The gradient of {quoted(culprit)} holds NaN, null, infinity or a "
            f"value too large for {narrowest}. Send finite numbers, or leave the tensor out."
        )
    for name, extra in setup.extras.items():
        extra.check(vector.extras.get(name))
    is_shared = setup.policy.holds_rounds or setup.settings.accumulate > 1 or ledger.window.count
    if (search or is_shared) and not (setup.goal and setup.goal.solves_with(options)):
        outcome.try_alone(state, arrival, vector, gradient.norm)
    return arrival


def _commit_update(state: State, command: Step, gradient: Gradient, placement: Apply) -> Commit:
    arrival, wake, setup = placement.arrival, placement.wake, state.setup
    norm = gradient.norm if gradient.setup is setup else None
    outcome_of = descending.outcome_of if setup.goal else outcome.outcome_of
    result, prepared, arrays = outcome_of(state, [arrival], [gradient.vector], norm)
    key = command.key and command.key.text
    event = events.Stepped(arrival, result, step=state.ledger.step + 1, time=arrival.time, key=key)
    event.vector = None if arrival.diverged else gradient.vector
    event.prepared, event.arrays = prepared, arrays
    if command.fields.loss != arrival.loss:
        event.not_finite = _loss_left_out(state, command, arrival)
    may_give_params = state.search or setup.goal or not setup.policy.gives_deltas
    reply_bytes = setup.layout.nbytes if may_give_params and command.fields.wait else 0
    if not (isinstance(prepared, Preview) and setup.policy.gives_deltas):
        return Commit(event, wake, then=_once_stored(command, arrival), reply_bytes=reply_bytes)
    basis = prepared.basis
    if basis is None and getattr(command.fields, "upload", None) and setup.duplex:
        basis = prepared.basis_for(state, [arrival])  # Another replica may have given previews.

    def reply(after: State) -> StepResult:
        receipt = after.ledger.members[arrival.worker].receipt
        assert receipt
        return _result(after, receipt, "deltas", prepared.deltas, basis)

    return Commit(event, wake, reply, reply_bytes=reply_bytes)


def _loss_left_out(state: State, command: Step, arrival: Arrival) -> NotFinite | None:
    """An arrival has no place for a loss that is not finite. Privacy must hide even that it was."""
    return not_finite(command.fields.loss) if arrival.weight and not state.setup.privacy else None


def _once_stored(command: Step, arrival: Arrival) -> Step:
    """It names its step, since its own commit may push its stamp out of the ledger."""
    if (fields := command.fields).step is None:
        fields = fields.model_copy(update={"step": arrival.step})
    return replace(command, fields=fields, gradient=None, is_stored=True)


def _answer(
    state: State, command: Step, member: Member, step: int, now: Now, superseded: bool = False
) -> Decision:
    """What came of the member's gradient at this step, in a form that brings it up to date."""
    ledger, is_latest = state.ledger, member.latest and step == member.latest.step
    if is_latest and member.in_round:
        if command.fields.wait:
            return _await_round(state, command, now)
        if state.setup.policy.is_round_overdue(ledger, now.steady):
            return rounds.close(state, now)
        if not superseded:
            return _acknowledge(state, None)
    receipt = member.receipt if is_latest and member.receipt else Receipt(ledger.step, False)
    if superseded:
        receipt = replace(receipt, applied=False, reason=_FIRST_STANDS)
    if not command.fields.wait:
        return _acknowledge(state, receipt)
    if receipt.step != ledger.step:
        return _with_params(state, receipt)
    basis = _basis_for(state, command, member)
    if not state.setup.policy.gives_deltas:
        return _with_params(state, receipt, basis if receipt.applied else None)
    if receipt.gives == "zeros":
        zeros = command.zeros() if command.zeros else Vector.zeros(state.setup.layout.everything)
        return Answer(lambda: _result(state, receipt, "deltas", zeros))
    if receipt.gives == "deltas" and (deltas := state.tensors.latest_deltas()):
        return Answer(lambda: _result(state, receipt, "deltas", deltas, basis))
    return _with_params(state, receipt)


def _basis_for(state: State, command: Step, member: Member) -> str | None:
    """Of the current step's previews. A resend under another upload id could not ask again."""
    if not member.latest or command.upload != member.latest.upload:
        return None
    # Once a round has closed, its deltas are served in parts under the step's stamp.
    stamp = state.ledger.stamp if state.setup.duplex == "round" else None
    return state.tensors.latest_basis() or stamp


def _await_round(state: State, command: Step, now: Now) -> Decision:
    due = state.setup.policy.round_closes_at(state.ledger, now.steady)
    if isinstance(due, Blocked):
        return _wait_for(state, command, due, now, needs_gradient=False)
    if now.steady < due:
        return _wait(state, command, Wait(due - now.steady), now)
    return rounds.close(state, now)


def _wait_for(
    state: State, command: Step, blocked: Blocked, now: Now, needs_gradient: bool
) -> Decision:
    workers = state.setup.settings.workers
    assert workers
    if (seconds := workers.timeout_seconds - command.waited) > 0:
        return _wait(state, command, Wait(seconds, needs_gradient), now)
    missing = blocked.missing()
    names = [quoted(name) for name in missing[:20]] + ["others"] * (len(missing) > 20)
    unnamed, advice = "that never called or came back", "DELETE the workers that are gone"
    if not state.setup.policy.has_team:
        unnamed, advice = "more of the population", "close the round"
    names += [f"{blocked.unseen} {unnamed}"] if blocked.unseen else []
    raise WorkersMissing(
        f"After {workers.timeout_seconds:g} s, this step still waits for "
        f"{', '.join(names) or 'more workers'}. Send it again to wait on, or {advice}.",
        missing=missing,
    )


def _wait(state: State, command: Step, wait: Wait, now: Now) -> Decision:
    """A step that waits on an open connection shows a roll call that its worker is alive."""
    answer = command.is_connected and team.answer_for(state, command.fields.worker or "", now)
    return answer or wait


def _acknowledge(state: State, receipt: Receipt | None) -> Answer:
    return Answer(lambda: Acknowledgement(receipt, state.ledger.step))


def _with_params(state: State, receipt: Receipt, basis: str | None = None) -> Answer:
    ledger, layout = state.ledger, state.setup.layout
    if not ledger.has_params:
        raise StepConflict(
            f"The session has moved on to step {ledger.step}, and holds no params to bring "
            "this caller up to date. Go on from the parameters of that step.",
            step=ledger.step,
        )

    def make() -> StepResult:
        return _result(state, receipt, "params", state.tensors.copy_params(), basis)

    return Answer(make, layout.nbytes)


def _result(
    state: State,
    receipt: Receipt,
    kind: Literal["deltas", "params"],
    vector: Vector,
    basis: str | None = None,
) -> StepResult:
    ledger, digest = state.ledger, state.setup.settings_digest
    notes = views.replacement(state) if kind == "params" else {}
    if privacy := state.setup.privacy:
        notes["epsilon"] = privacy.spent(ledger)["epsilon"]
    result = StepResult(receipt, ledger.step, ledger.stamp, digest, kind, vector, notes, basis)
    if not state.setup.goal:
        return result
    is_return = kind == "params" and receipt.step == ledger.step and receipt.applied
    deltas = state.tensors.deltas if is_return else None
    return replace(result, notes=notes | views.ending(state), nearest_deltas=deltas)

"""The closing of a round."""

from gradwire.protocol.errors import Invalid, StepConflict
from gradwire_service.sessions.machine import descending, outcome
from gradwire_service.sessions.machine.commands import Answer, CloseRound, Commit, Decision, Now
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.records import events


def close(state: State, now: Now) -> Commit:
    """Any request may find that the round is due. Only one such commit can win."""
    arrivals = state.ledger.round_in_order()
    outcome_of = descending.outcome_of if state.setup.goal else outcome.outcome_of
    result, prepared, arrays = outcome_of(state, arrivals, state.tensors.held_in_round(arrivals))
    event = events.Closed(result, step=state.ledger.step + 1, time=now.wall)
    event.prepared, event.arrays = prepared, arrays
    return Commit(event, wake=True)


def close_on_request(state: State, command: CloseRound, now: Now) -> Decision:
    ledger, policy, step = state.ledger, state.setup.policy, command.step
    if step is None:
        must_close = policy.is_round_overdue(ledger, now.steady)
    elif not policy.has_unattended_rounds:
        raise Invalid("Only a round of workers in population mode can be closed on request.")
    elif step > ledger.step:
        detail = f"step {step} is ahead of the session, which is at step {ledger.step}."
        raise StepConflict(detail, step=ledger.step)
    else:
        must_close = step == ledger.step and bool(ledger.round)
    return close(state, now) if must_close else Answer(lambda: {"step": ledger.step})

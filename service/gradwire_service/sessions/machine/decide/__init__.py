"""From a command to a decision. Only this package makes events."""

from collections.abc import Callable
from typing import Any

from gradwire.protocol.errors import Unavailable
from gradwire_service.sessions.machine import commands
from gradwire_service.sessions.machine.commands import Command, Decision, Now
from gradwire_service.sessions.machine.decide import edits, rounds, step, team, tokens
from gradwire_service.sessions.machine.state import LARGE, State
from gradwire_service.sessions.machine.workers.policy import Blocked

_DECIDERS: dict[type, Callable[[State, Any, Now], Decision]] = {
    commands.Step: step.decide,
    commands.CloseRound: rounds.close_on_request,
    commands.Patch: edits.patch,
    commands.Measure: edits.measure,
    commands.ReplaceParams: edits.replace_params,
    commands.Restore: edits.restore,
    commands.MarkLoss: edits.mark_loss,
    commands.Join: team.join,
    commands.Leave: team.leave,
    commands.ActInRoll: team.act_in_roll,
    commands.GrantToken: tokens.grant,
    commands.RevokeToken: tokens.revoke,
}


def decide(state: State, command: Command[Any], now: Now) -> Decision:
    """The next thing to do for this command. It changes nothing, and raises to refuse.

    It goes by the state alone. So a resend, a retry after a lost race and the second half of a
    command that takes two events are all the same call.
    """
    if command.proof:
        tokens.require(state.ledger, command.proof, now.wall)
    require_epoch(state, command.epoch)
    return _DECIDERS[type(command)](state, command, now)


def effort(state: State, command: Command[Any], now: Now) -> int:
    """About how many bytes deciding goes through."""
    match command:
        case commands.Step(gradient=gradient) if state.setup.policy.holds_rounds:
            if state.ledger.round:
                due = state.setup.policy.round_closes_at(state.ledger, now.steady)
                if not isinstance(due, Blocked) and due <= now.steady:
                    return max(state.effort(0), gradient.vector.nbytes if gradient else 0)
            return gradient.vector.nbytes if gradient else 0
        case commands.Step(gradient=gradient) if gradient:
            if (nbytes := state.effort(gradient.vector.nbytes)) < LARGE:
                return nbytes
            return state.effort(0) if state.tensors.has_finished_with(gradient.vector) else nbytes
        case commands.CloseRound():
            return state.effort(0)
        case commands.Patch(changes=changes):
            is_bounded = "bounds" in changes or state.setup.bounding
            return 1024 * len(state.setup.layout) + (state.setup.nbytes if is_bounded else 0)
        case commands.ReplaceParams() if state.setup.bounding:
            return state.setup.layout.nbytes
        case commands.Restore(checkpoint=checkpoint, live_history=history):
            return checkpoint.nbytes + 512 * history.size
    return 0


def require_epoch(state: State, epoch: str | None) -> None:
    if epoch not in (None, state.ledger.epoch):
        raise Unavailable("The session was made anew during this request. Send it again.")

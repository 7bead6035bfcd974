"""The steps of a session that has a goal: each full window is one evaluation of its objective.

A solver then names the next point, or else the rule makes its usual update. When the run ends, the
session moves to the best point.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from gradwire.protocol.errors import Invalid
from gradwire.protocol.layout import Array, Packed
from gradwire_service.optim import Ending, Evaluation, sum_of_squares
from gradwire_service.optim.rules.newton import HESSIAN
from gradwire_service.optim.solvers import endings
from gradwire_service.sessions.arrays import arithmetic
from gradwire_service.sessions.arrays.vectors import Vector
from gradwire_service.sessions.machine import preview, solver_memory, stopping, window
from gradwire_service.sessions.machine.preview import OptionsByRule, UpdatePlan
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.machine.tensors import BEST, Tensors
from gradwire_service.sessions.records.descent import Descent, Finding, MemoryChanges
from gradwire_service.sessions.records.steps import Arrival, Outcome, Window

_DELTAS = "deltas"
_NO_START = "The loss or gradient is not finite, and there is no earlier point to go back to."


class _Verdict(NamedTuple):
    to: Array | Ending | None
    """None if the rule's update leads on."""
    memory: MemoryChanges = MemoryChanges()
    arrays: Mapping[str, Array] = {}


def solver_takes(state: State, loss: float | None, options: OptionsByRule) -> bool:
    """Whether a step is for the solver. It raises if the step lacks what the goal needs."""
    goal, descent, name = state.goal, state.ledger.descent, state.setup.settings.optimizer.name
    if loss is None and (goal.needs_solver or goal.stop.ftol is not None):
        raise Invalid(f"{name if goal.needs_solver else 'stop.ftol'} needs a loss with each step.")
    if goal.needs_solver and not goal.solves_with(options):
        raise Invalid(f"{name} finds each step's length itself, so a step cannot set its options.")
    if loss is None:
        return False
    if math.isfinite(loss) or (descent and descent.is_searching):
        return _may_solve(state, options)
    has_best = descent and descent.best_loss is not None
    if goal.needs_solver or (any(each is not None for each in goal.tolerances) and not has_best):
        raise Invalid(f"{_NO_START} Start where both are finite.")
    return False


def outcome_of(
    state: State,
    arrivals: Sequence[Arrival],
    gradients: Sequence[Vector],
    known_norm: float | None = None,
) -> UpdatePlan:
    """In place of `preview.outcome_of`."""
    goal, ledger = state.goal, state.ledger
    before = ledger.descent or Descent(ledger.updates)
    if before.ending and state.setup.settings.stop:
        return _dropped(state, before.ending.reason)
    totals, options = ledger.window.plus(arrivals), ledger.roll.options_for(arrivals)
    is_full = totals.count >= state.setup.settings.accumulate
    has_losses = totals.diverged or totals.loss_weight == totals.weight
    solves = goal.needs_solver or (has_losses and _may_solve(state, options))
    if solves and totals.diverged and not is_full:  # The caller's windows must stay in step.
        return UpdatePlan(None, window.gather(state, arrivals, gradients))
    is_followed = solves or goal.follows_every_step or ledger.descent
    if not (is_followed and is_full and (totals.weight or totals.diverged)):
        return preview.outcome_of(state, arrivals, gradients, known_norm)

    found = _evaluate(state, arrivals, gradients, totals, is_start=not before.is_searching)
    if before.ending:  # Nobody asked for a stop, so another loss at this point starts a new run.
        if stopping.is_best_again(before, found.loss, found.point.itemsize):
            return _dropped(state, before.ending.reason)
        before = Descent(before.steps)
    if solves and found.is_start and found.loss is None:
        return _dropped(state, _NO_START)
    descent = stopping.counted(before, found.loss)
    verdict = _ask_solver(state, found) if solves else _judge(state, descent, found)
    finding = _finding(state, descent, found, verdict)
    ending = finding.descent.ending
    if ending and (ending.converged or descent.best_loss is not None):
        is_here = finding.is_best or descent.best_loss is None
        target = state.tensors.optimizer.params if is_here else state.tensors.named[BEST]
    elif isinstance(verdict.to, np.ndarray):
        target = verdict.to
    else:
        plan = preview.outcome_of(state, arrivals, gradients, known_norm)
        return plan._replace(outcome=plan.outcome and replace(plan.outcome, finding=finding))
    loss = None if totals.diverged else totals.loss  # Its finite shares alone would mislead.
    return _move(state, target, found, finding, loss, verdict.arrays)


def remember(
    before: State,
    finding: Finding,
    arrivals: Sequence[Arrival],
    gradients: Sequence[Vector],
    arrays: Mapping[str, Array],
) -> None:
    """The tensors' side of a finding. Call it before the parameters move."""
    tensors, sources = before.tensors, finding.memory.aliases.values()
    known = {"point": _point(before)} if finding.is_best or sources else {}
    if "gradient" in sources:
        combined, _ = window.combine(before, arrivals, gradients)
        known["gradient"] = before.goal.objective.gradient(combined, known["point"])
    if finding.is_best:
        tensors.named[BEST] = known["point"]
    tensors.memory = solver_memory.changed(tensors.memory, finding.memory, arrays, known)


def make_move(tensors: Tensors, outcome: Outcome, arrays: Mapping[str, Array]) -> None:
    optimizer, deltas = tensors.optimizer, arrays[_DELTAS]
    is_return = outcome.result == "returned"
    optimizer.move_to(tensors.named[BEST] if is_return else optimizer.params + deltas)
    tensors.deltas = Vector(Packed(optimizer.layout.everything, deltas))


def _may_solve(state: State, options: OptionsByRule) -> bool:
    """A run that has taken plain steps with a loss, as in release 0.1.0, keeps to them."""
    ledger, goal = state.ledger, state.goal
    has_had_loss = ledger.history.latest and ledger.history.latest.loss is not None
    is_plain = has_had_loss and not (ledger.descent or goal.follows_every_step)
    if is_plain and ledger.origin == state.setup.stored_settings:
        return False
    return goal.solves_with(options)


def _dropped(state: State, reason: str) -> UpdatePlan:
    return UpdatePlan(Outcome("dropped", state.ledger.progress, reason=reason))


def _point(state: State) -> Array:
    """A copy of the parameters. A start in float32 may be one rounding outside its bounds."""
    params, bounding = state.tensors.optimizer.params, state.setup.bounding
    return bounding.box.clip(params) if bounding else arithmetic.copy(params)


@np.errstate(all="ignore")
def _evaluate(
    state: State,
    arrivals: Sequence[Arrival],
    gradients: Sequence[Vector],
    totals: Window,
    is_start: bool,
) -> Evaluation:
    setup, objective, point = state.setup, state.goal.objective, _point(state)
    too_far = Evaluation(point, None, None, is_start=is_start)
    if totals.diverged:
        return too_far
    with suppress(Invalid):  # An aggregator's refusal comes again in the rule's update.
        combined, _ = window.combine(state, arrivals, gradients)
        gradient, loss = objective.gradient(combined, point), totals.loss
        if loss is not None:  # A sum of gradients is the gradient of the sum of the losses.
            loss = objective.loss(loss * window.lone_factor(setup, totals.weight), point)
        if (hessian := combined.extras.get(HESSIAN.name)) is not None:
            hessian = objective.hessian(hessian, getattr(setup.settings.optimizer, "damping", 0.0))
        is_whole = setup.extras.keys() <= combined.extras.keys()
        parts = (part for part in (loss, gradient, hessian) if part is not None)
        if is_whole and all(np.isfinite(part).all() for part in parts):
            return Evaluation(point, loss, gradient, hessian, is_start)
    return too_far


@np.errstate(all="ignore")
def _ask_solver(state: State, found: Evaluation) -> _Verdict:
    goal, old = state.goal, state.tensors.memory
    assert goal.solver
    if found.loss is None:
        found = Evaluation(found.point, None, None)
    new, to = goal.solver.advance(old, found, state.setup.box, goal.tolerances)
    if isinstance(to, np.ndarray):
        landing = found.point + state.setup.box.deltas_to(to, found.point)
        to = to if np.isfinite(landing).all() else endings.UNBOUNDED
    known = {"point": found.point, "gradient": found.gradient}
    at_hand = {name: array for name, array in known.items() if array is not None}
    return _Verdict(to, *solver_memory.changes(old, new, at_hand))


def _judge(state: State, descent: Descent, found: Evaluation) -> _Verdict:
    if found.gradient is None:
        return _Verdict(None)
    box, wanted = state.setup.box, state.goal.tolerances
    return _Verdict(
        stopping.ending_at(descent, found.loss, found.point, found.gradient, box, wanted)
    )


def _finding(state: State, descent: Descent, found: Evaluation, verdict: _Verdict) -> Finding:
    ending = verdict.to if isinstance(verdict.to, Ending) else None
    max_steps = state.goal.stop.max_steps
    if not ending and max_steps and descent.steps >= max_steps:
        ending = endings.out_of_steps(max_steps)
    loss, itemsize = found.loss, found.point.itemsize
    has_converged = ending and ending.converged
    if has_converged and loss is not None and stopping.ties_with_best(descent, loss, itemsize):
        descent = replace(descent, best_loss=loss)
    is_searching = not ending and verdict.to is not None
    descent = replace(descent, ending=ending, is_searching=is_searching)
    return Finding(descent, loss is not None and loss == descent.best_loss, verdict.memory)


@np.errstate(all="ignore")
def _move(
    state: State,
    target: Array,
    found: Evaluation,
    finding: Finding,
    loss: float | None,
    arrays: Mapping[str, Array],
) -> UpdatePlan:
    params, box = state.tensors.optimizer.params, state.setup.box
    deltas = np.nan_to_num(box.deltas_to(target, params))
    # No delta takes a caller from 1 to 1e-20, so the way back may need the parameters themselves.
    must_be_exact = finding.descent.ending and finding.descent.best_loss is not None
    misses = must_be_exact and not np.array_equal(params + deltas, box.clip(target))
    outcome = Outcome(
        "returned" if misses and state.ledger.has_params else "moved",
        state.ledger.progress,
        loss=loss,
        grad_norm=_norm(found.gradient),
        update_norm=_norm(deltas),
        finding=finding,
    )
    return UpdatePlan(outcome, arrays={_DELTAS: deltas, **arrays})


def _norm(values: Array | None) -> float | None:
    squares = math.inf if values is None else sum_of_squares(values, 0, len(values))
    return math.sqrt(squares) if math.isfinite(squares) else None

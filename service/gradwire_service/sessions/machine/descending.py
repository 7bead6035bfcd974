"""The steps of a session that has a goal: each full window is one evaluation of its objective.

A solver then names the next point, or else the rule makes its usual update. When the run ends, the
session moves to the best point.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from gradwire.protocol.errors import Invalid
from gradwire.protocol.layout import Array, Packed
from gradwire_service.optim import Ending, Evaluation, Tolerances, sum_of_squares
from gradwire_service.optim.solvers import endings
from gradwire_service.sessions.arrays.vectors import Vector
from gradwire_service.sessions.machine import evaluation, solver_memory, stopping, window
from gradwire_service.sessions.machine.evaluation import Found
from gradwire_service.sessions.machine.outcome import UpdatePlan
from gradwire_service.sessions.machine.outcome import outcome_of as outcome_by_rule
from gradwire_service.sessions.machine.preview import OptionsByRule
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.machine.tensors import BEST, Tensors
from gradwire_service.sessions.records.descent import Descent, Finding, MemoryChanges
from gradwire_service.sessions.records.steps import Arrival, Outcome

_DELTAS = "deltas"
_NO_START = "The loss or gradient is not finite, and there is no earlier point to go back to."


class _Verdict(NamedTuple):
    to: Array | Ending | None
    """None if neither a solver nor a tolerance has spoken."""
    memory: MemoryChanges = MemoryChanges()
    arrays: Mapping[str, Array] = {}


def check_step(state: State, loss: float | None, options: OptionsByRule) -> bool:
    """Raises if a step lacks what the goal needs. Says whether it may be "too far"."""
    goal, descent = state.goal, state.ledger.descent or Descent()
    name = state.setup.settings.optimizer.name
    if descent.ending and state.setup.settings.stop:
        return True  # It will be dropped, whatever it holds.
    if loss is None and (goal.needs_solver or goal.stop.ftol is not None):
        raise Invalid(f"{name if goal.needs_solver else 'stop.ftol'} needs a loss with each step.")
    if goal.needs_solver and not goal.solves_with(options):
        raise Invalid(f"{name} finds each step's length itself, so a step cannot set its options.")
    if loss is None:
        return False
    if descent.best_loss is not None:
        return _may_solve(state, options)
    if not math.isfinite(loss) and (goal.needs_solver or goal.tolerances != Tolerances()):
        raise Invalid(f"{_NO_START} Start where both are finite.")
    return False


def outcome_of(
    state: State,
    arrivals: Sequence[Arrival],
    gradients: Sequence[Vector],
    known_norm: float | None = None,
) -> UpdatePlan:
    """In place of `outcome.outcome_of`."""
    goal, ledger = state.goal, state.ledger
    if ledger.descent and ledger.descent.ending and state.setup.settings.stop:
        return _dropped(state, ledger.descent.ending.reason)
    by_rule = partial(outcome_by_rule, state, arrivals, gradients, known_norm)
    totals, options = ledger.window.plus(arrivals), window.options_for(state, arrivals)
    is_full = totals.count >= state.setup.settings.accumulate
    has_losses = totals.diverged or totals.loss_weight == totals.weight
    solves = goal.needs_solver or (has_losses and _may_solve(state, options))
    if solves and totals.diverged and not is_full:  # The caller's windows must stay in step.
        return UpdatePlan(None, window.gather(state, arrivals, gradients))
    is_followed = solves or goal.follows_every_step or ledger.descent
    if not (is_followed and is_full and (totals.weight or totals.diverged)):
        return by_rule()

    found = evaluation.evaluate(state, arrivals, gradients, totals)
    if isinstance(before := _run_that_it_joins(state, found, len(arrivals), solves), str):
        return _dropped(state, before)
    descent, is_best = stopping.counted(before, found.reading, goal.stop.gtol)
    if not solves:
        verdict = _Verdict(stopping.ending_at(descent, found.reading, goal.tolerances))
    elif descent.is_searching or is_best or stopping.ties_with_best(descent, found.reading):
        verdict = _ask_solver(state, found, is_start=not descent.is_searching)
    else:  # New settings broke off a line search at a bad point.
        verdict = _Verdict(None)
    finding = Finding(_concluded(state, descent, verdict), is_best, verdict.memory)

    ending, has_best = finding.descent.ending, descent.best_loss is not None
    if ending and (ending.converged or has_best):
        target = state.tensors.named[BEST] if has_best and not is_best else found.values.point
    elif isinstance(verdict.to, np.ndarray):
        target = verdict.to
    elif solves:  # The search starts again from the best point, once that has been evaluated anew.
        target, finding = state.tensors.named[BEST], Finding(Descent(descent.steps))
    else:
        plan = by_rule()
        return plan._replace(outcome=plan.outcome and replace(plan.outcome, finding=finding))
    return _move(state, target, found, finding, verdict.arrays)


def remember(
    before: State,
    finding: Finding,
    arrivals: Sequence[Arrival],
    gradients: Sequence[Vector],
    arrays: Mapping[str, Array],
) -> None:
    """The tensors' side of a finding. Call it before the parameters move."""
    tensors, sources = before.tensors, finding.memory.aliases.values()
    known = {"point": evaluation.point_of(before)} if finding.is_best or sources else {}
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
    untagged = {"tags": None}
    if is_plain and ledger.origin | untagged == state.setup.stored_settings | untagged:
        return False
    return goal.solves_with(options)


def _dropped(state: State, reason: str) -> UpdatePlan:
    return UpdatePlan(Outcome("dropped", state.ledger.progress, reason=reason))


def _run_that_it_joins(state: State, found: Found, workers: int, solves: bool) -> Descent | str:
    """The run so far, or a new one if this is another function. Text says why it counts in none."""
    run = state.ledger.descent or Descent(state.ledger.updates)
    is_finite = found.reading.loss is not None
    if run.ending and (not is_finite or stopping.is_best_again(run, found.reading)):
        return run.ending.reason
    if not is_finite:
        return _NO_START if solves and run.best_loss is None else run
    is_other_function = run.ending or (solves and run.workers != workers)
    return replace(Descent(run.steps) if is_other_function else run, workers=workers)


@np.errstate(all="ignore")
def _ask_solver(state: State, found: Found, is_start: bool) -> _Verdict:
    goal, old, box = state.goal, state.tensors.memory, found.box
    assert goal.solver
    values = found.values._replace(is_start=is_start)
    if values.loss is None:
        values = Evaluation(values.point, None, None)
    new, to = goal.solver.advance(old, values, box, goal.tolerances)
    if isinstance(to, np.ndarray):
        landing = values.point + box.deltas_to(to, values.point)
        to = box.clip(to) if np.isfinite(landing).all() else endings.UNBOUNDED
    known = {"point": values.point, "gradient": values.gradient}
    at_hand = {name: array for name, array in known.items() if array is not None}
    return _Verdict(to, *solver_memory.changes(old, new, at_hand))


def _concluded(state: State, descent: Descent, verdict: _Verdict) -> Descent:
    ending = verdict.to if isinstance(verdict.to, Ending) else None
    max_steps = state.goal.stop.max_steps
    if not ending and max_steps and descent.steps >= max_steps:
        ending = endings.out_of_steps(max_steps)
    return replace(descent, ending=ending, is_searching=not ending and verdict.to is not None)


@np.errstate(all="ignore")
def _move(
    state: State, target: Array, found: Found, finding: Finding, arrays: Mapping[str, Array]
) -> UpdatePlan:
    params, box = state.tensors.optimizer.params, state.setup.box
    deltas = np.nan_to_num(box.deltas_to(target, params))
    # No delta takes a caller from 1 to 1e-20, so the way back may need the parameters themselves.
    is_return = target is state.tensors.named.get(BEST) and not finding.descent.is_searching
    misses = is_return and not np.array_equal(params + deltas, target)
    outcome = Outcome(
        "returned" if misses and state.ledger.has_params else "moved",
        state.ledger.progress,
        loss=found.given_loss,
        grad_norm=_norm(found.values.gradient),
        update_norm=_norm(deltas),
        finding=finding,
    )
    return UpdatePlan(outcome, arrays={_DELTAS: deltas, **arrays})


def _norm(values: Array | None) -> float | None:
    squares = math.inf if values is None else sum_of_squares(values, 0, len(values))
    return math.sqrt(squares) if math.isfinite(squares) else None

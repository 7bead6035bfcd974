"""From an event to the next state. Serving, recovering and catching up all go through `apply`."""

from collections.abc import Callable, Sequence
from functools import partial

import msgspec
from msgspec.structs import replace

from gradwire_service.sessions.arrays.vectors import Vector
from gradwire_service.sessions.config.settings import Settings
from gradwire_service.sessions.machine import descending, goal, pace, recording, window
from gradwire_service.sessions.machine.preview import Preview
from gradwire_service.sessions.machine.setup import Setup
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.machine.tensors import Tensors, new_optimizer
from gradwire_service.sessions.machine.workers import membership, roll_call
from gradwire_service.sessions.machine.workers.policy import TeamPolicy
from gradwire_service.sessions.records import events
from gradwire_service.sessions.records.base import Event, Image
from gradwire_service.sessions.records.descent import Descent
from gradwire_service.sessions.records.history import UPDATES, Point, series_of
from gradwire_service.sessions.records.ledger import UPDATES_KEPT, Ledger
from gradwire_service.sessions.records.repeats import BEFORE_DIGEST, FirstReply, RequestKey
from gradwire_service.sessions.records.spending import joined
from gradwire_service.sessions.records.steps import Arrival, Gives, Outcome, Receipt, Window

_KEYS_KEPT, _STAMPS_KEPT = 32, 256
_GIVES: dict[str, Gives] = {"updated": "deltas", "dropped": "zeros", "restarted": "params"}
_GIVES |= {"moved": "deltas", "returned": "params"}
_APPLIED = {"updated", "moved", "returned"}


class Transition(msgspec.Struct, frozen=True):
    state: State
    work: Callable[[], None] | None = None
    """Brings the tensors up to this state. It runs once, after the commit and before the next."""
    effort: int = 0
    """About how many bytes `work` goes through."""
    worker: str | None = None
    """The member that the event is about."""
    point: Point | None = None
    """What the history gains, in this `series`."""
    series: str = UPDATES


def apply(state: State, event: Event) -> Transition:
    """It changes nothing, so the next state can be looked at before the event is committed."""
    before, setup, tensors = state.ledger, state.setup, state.loaded
    if isinstance(restored := event.prepared, State):
        before, setup, tensors = restored.ledger, restored.setup, restored.loaded
    ledger, effort = before.editable_copy(), 0
    work: Callable[[Tensors], None] | None = None
    worker: str | None = None
    point, series = None, UPDATES
    if event.time < ledger.updated_at:
        membership.set_clock_back(ledger, event.time)
    match event:
        case events.Stepped(arrival, outcome):
            membership.record_arrival(ledger, arrival, clock=arrival.clock + 1)
            pace.note_step(ledger, event, before.members.get(arrival.worker))
            point = _count_gradients(ledger, state, event, [arrival], outcome)
            work, worker = partial(_use_gradients, state, event, [arrival], outcome), arrival.worker
            effort = state.effort(event.vector.nbytes if event.vector else 0)
        case events.Contributed(arrival):
            membership.record_arrival(ledger, arrival)
            recording.note_held_loss(ledger, arrival.worker, event.not_finite)
            ledger.round = [*ledger.round, arrival]
            work, worker = partial(_hold_gradient, arrival.worker, event.vector), arrival.worker
        case events.Closed(outcome):
            arrivals, ledger.round = ledger.round_in_order(), []
            pace.note_step(ledger, event, None)
            point = _count_gradients(ledger, state, event, arrivals, outcome)
            work, effort = partial(_use_gradients, state, event, arrivals, outcome), state.effort(0)
        case events.Declined(arrival, reason):
            receipt = Receipt(ledger.step, False, staleness=arrival.staleness, reason=reason)
            membership.record_arrival(ledger, arrival, receipt)
            worker = arrival.worker
        case events.Joined(worker):
            membership.join(ledger, _team_policy(setup), worker, event.time)
        case events.Left(worker, forget=False):
            membership.leave(ledger, _team_policy(setup), worker, event.time)
        case events.Left(worker):
            membership.forget(ledger, _team_policy(setup), worker)
        case events.RollActed(action):
            roll_call.act(ledger, _team_policy(setup).workers, action, event.time)
        case events.Granted(id, token):
            live = {key: each for key, each in ledger.tokens.items() if each.is_live(event.time)}
            ledger.tokens = live | {id: token}
        case events.Revoked(id):
            ledger.tokens = {key: each for key, each in ledger.tokens.items() if key != id}
        case events.Measured(value, progress, report, name):
            ledger.progress, series = progress, series_of(name)
            point = recording.add_metric(ledger, event, name, value, report)
        case events.Changed(settings, progress):
            ledger.progress = progress
            if isinstance(event.prepared, Setup):
                setup = event.prepared
            elif settings != setup.stored_settings:
                setup = setup.with_settings(Settings.read(settings))
            ledger.descent = goal.carried_over(ledger.descent, state.setup.goal, setup.goal)
            work, effort = partial(Tensors.reconfigure, setup=setup), _effort_of_all(setup)
        case events.Replaced():
            if ledger.has_params and not event.step:
                ledger.first_stamps = [*ledger.first_stamps[1 - _STAMPS_KEPT :], ledger.stamp]
                ledger.stamps = [event.commit]
            ledger.has_params, ledger.search_began = True, None
            ledger.descent = ledger.descent and Descent()
            if ledger.descent or (setup.goal and setup.goal.follows_every_step):
                ledger.window = Window()  # An evaluation's shares must all be from one point.
            _start_over(ledger, event.step, "The parameters were replaced.")
            work, effort = partial(_replace_params, event.vector, ledger), _effort_of_all(setup)
        case events.Restored():
            if ledger.roll.starts:
                ledger.roll.restored_at_step = event.step
            _start_over(ledger, event.step, "The session was restored from a checkpoint.")
        case events.Rewound(spending):
            if both := joined(ledger.spending, spending):
                ledger.spending = replace(ledger.spending or both, costs=both.costs)
            ledger.lost_at, work = event.step, _drop_round
            _start_over(ledger, event.step, "The store lost data.")
        case _:
            raise TypeError(f"apply has no case for {type(event).__name__}")
    old, new = state.setup.settings, setup.settings
    if old is not new and (old.optimizer, old.groups) != (new.optimizer, new.groups):
        ledger.roll.options = []  # The new settings take their place.
    if event.step != ledger.step:
        is_skip = isinstance(event, (events.Replaced, events.Rewound))
        if is_skip and setup.policy.history_counts_rounds:
            ledger.history_lag += event.step - ledger.step
        _move_to(ledger, event.step, event.commit)
    ledger.updated_at = event.time
    after = State(setup, ledger, tensors, event.commit)
    if event.key:
        remember_key(after, event.key)
    on_tensors = partial(work, tensors) if work and tensors and not setup.is_sharded else None
    return Transition(after, on_tensors, effort, worker, point, series)


def image_in(event: Event) -> Image | None:
    """A whole session that the event brings. Its `prepared` must be that, loaded as a `State`."""
    return event.image if isinstance(event, events.Restored) else None


def marks_loss(event: Event) -> bool:
    return isinstance(event, events.Rewound)


def replay_cost(state: State, event: Event) -> int:
    """The work of applying an event, apart from its bytes, counted in small steps."""
    if not isinstance(event, (events.Changed, events.RollActed, events.Restored)):
        return 1
    # New settings are parsed group by group, and matched with every tensor.
    groups = 0 if isinstance(event, events.Restored) else len(event.settings.get("groups", ()))
    return 8 + groups + len(state.setup.layout) * (1 + groups // 8) // 64


def remember_key(state: State, text: str) -> None:
    """Note in a ledger that is still being made where it stands, for resends of this request."""
    ledger, key = state.ledger, RequestKey.read(text)
    first = FirstReply(key.digest, ledger.step, ledger.stamp, ledger.updates, state.lr)
    ledger.repeats = ledger.repeats.plus(key, first)
    ledger.keys = [*ledger.keys[1 - _KEYS_KEPT :], text.partition(BEFORE_DIGEST)[0]]


def _count_gradients(
    ledger: Ledger, state: State, event: Event, arrivals: Sequence[Arrival], outcome: Outcome | None
) -> Point | None:
    """Returns the history's point, if they made an update."""
    for arrival in arrivals:
        membership.count_gradient(ledger, arrival.worker, _receipt(event.step, arrival, outcome))
    if ledger.roll.starts and (outcome is None or outcome.result != "dropped"):
        roll_call.note_used(ledger.roll, arrivals)
    not_finite = None
    if event.not_finite or ledger.not_finite_in_round or ledger.not_finite_in_window:
        not_finite = recording.take_not_finite(ledger, event, arrivals)
    if privacy := state.setup.privacy:
        privacy.count(ledger, arrivals, outcome)
    if outcome is None:
        ledger.window = ledger.window.plus(arrivals, state.setup.keeps_each_gradient)
        ledger.not_finite_in_window = not_finite
        return None
    ledger.window, ledger.progress = Window(), outcome.progress
    if outcome.finding:
        ledger.descent = outcome.finding.descent
    if not state.search:
        ledger.search_began = None
    elif ledger.search_began is None:
        ledger.search_began = ledger.updates
    if outcome.result == "restarted":
        ledger.updates, ledger.replaced_at = ledger.search_began or 0, event.step
    if outcome.result not in _APPLIED:
        return None
    ledger.updates += 1
    if (staleness := arrivals[-1].staleness) is not None:
        ledger.update_steps = [*ledger.update_steps[1 - UPDATES_KEPT :], event.step]
    return recording.add_update(ledger, event, outcome, staleness, not_finite)


def _use_gradients(
    before: State,
    event: Event,
    arrivals: Sequence[Arrival],
    outcome: Outcome | None,
    tensors: Tensors,
) -> None:
    """The tensors' side of `_count_gradients`."""
    gradients = [event.vector or tensors.round.get(arrival.worker) for arrival in arrivals]
    vectors, prepared = [vector for vector in gradients if vector], event.prepared
    _drop_round(tensors)
    if outcome is None:
        if not isinstance(prepared, list):
            prepared = window.gather(before, arrivals, vectors, event.arrays)
        tensors.window = prepared
        return
    if not before.search:
        tensors.search_start = None
    elif tensors.search_start is None:
        tensors.search_start = new_optimizer(before.setup, tensors.places())
    if outcome.finding:
        descending.remember(before, outcome.finding, arrivals, vectors, event.arrays)
    if outcome.hyperparameters:
        if not isinstance(prepared, Preview):
            combined, _ = window.combine(before, arrivals, vectors, event.arrays)
            prepared = Preview(before, combined, outcome.hyperparameters, vectors)
            prepared.recorded = event.arrays
            prepared.finish()
        prepared.make_change(tensors)
        tensors.deltas = prepared.deltas if before.setup.policy.gives_deltas else None
        tensors.basis = prepared.basis
    elif outcome.result == "restarted":
        tensors.return_to_start()
    elif outcome.result in _APPLIED:
        descending.make_move(tensors, outcome, event.arrays)
    tensors.window = []


def _hold_gradient(worker: str, gradient: Vector | None, tensors: Tensors) -> None:
    if gradient:
        tensors.round[worker] = gradient


def _replace_params(params: Vector | None, after: Ledger, tensors: Tensors) -> None:
    assert params
    tensors.window = tensors.window if after.window.count else []
    tensors.optimizer.replace_params(params.packed.values)
    tensors.search_start, tensors.named, tensors.memory = None, {}, {}
    _drop_round(tensors)


def _drop_round(tensors: Tensors) -> None:
    tensors.round, tensors.deltas = {}, None
    tensors.drop_forecasts()


def _start_over(ledger: Ledger, step: int, reason: str) -> None:
    """Every caller must now take the parameters, those in the open round included."""
    receipt = Receipt(step, False, reason=reason)
    for arrival in ledger.round:
        ledger.members[arrival.worker] = replace(ledger.members[arrival.worker], receipt=receipt)
    ledger.round, ledger.replaced_at = [], step


def _move_to(ledger: Ledger, step: int, commit: str) -> None:
    kept = _STAMPS_KEPT - 1 if step == ledger.step + 1 else 0  # They must be of steps in a row.
    stamps, dropped = ledger.stamps, max(0, len(ledger.stamps) - kept)
    for place in range(dropped):
        ledger.lineage = ledger.lineage.plus(ledger.step + 1 - len(stamps) + place, stamps[place])
    ledger.step, ledger.stamps = step, stamps[dropped:]
    ledger.stamps.append(commit)


def _receipt(step: int, arrival: Arrival, outcome: Outcome | None) -> Receipt:
    if outcome is None:
        return Receipt(step, True, "zeros", staleness=arrival.staleness)
    return Receipt(
        step,
        applied=outcome.result in _APPLIED,
        gives=_GIVES[outcome.result],
        lr=outcome.lr,
        grad_norm=outcome.grad_norm,
        staleness=arrival.staleness,
        damping=outcome.damping,
        restarted=outcome.result == "restarted" or None,
        reason=outcome.reason,
    )


def _effort_of_all(setup: Setup) -> int:
    return max(setup.nbytes, 8192 * len(setup.layout))


def _team_policy(setup: Setup) -> TeamPolicy:
    assert isinstance(setup.policy, TeamPolicy)
    return setup.policy

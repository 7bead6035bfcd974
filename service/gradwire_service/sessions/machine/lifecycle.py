"""The first state of a session that is created, forked or imported, and who may join it."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from gradwire.protocol.errors import Conflict, Invalid, quoted
from gradwire_service.optim import Progress
from gradwire_service.sessions.config.limits import Limits
from gradwire_service.sessions.config.settings import OF_CREATION, Settings, sets_lr
from gradwire_service.sessions.config.tags import Tags
from gradwire_service.sessions.machine import next_rate, privacy
from gradwire_service.sessions.machine.apply import remember_key
from gradwire_service.sessions.machine.checkpoints import Checkpoint, without_round
from gradwire_service.sessions.machine.goal import carried_over
from gradwire_service.sessions.machine.setup import Setup
from gradwire_service.sessions.machine.shards.asking import SlicedTensors
from gradwire_service.sessions.machine.shards.setups import for_new_session
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.machine.tensors import BEST, Tensors
from gradwire_service.sessions.machine.workers import membership
from gradwire_service.sessions.records.full_history import History
from gradwire_service.sessions.records.ledger import Ledger
from gradwire_service.sessions.records.repeats import RequestKey
from gradwire_service.sessions.records.spending import joined
from gradwire_service.sessions.records.team import Team

_OF_ONE_SESSION = (
    *("first_stamps", "keys", "repeats", "lineage"),
    *("team", "roll", "tokens", "copied_settings"),
)
"""What a ledger knows of its own callers and commits. No copy takes it along."""
_KEPT_BY_RESTORE = (
    *_OF_ONE_SESSION,
    *("epoch", "origin", "created_at", "updated_at", "step", "stamps", "lost_at"),
    *("members", "round", "first_heard_at"),
)


def as_new_session(state: State, epoch: str, now: float, key: RequestKey | None = None) -> State:
    """A new session that starts from `state`. A copy keeps the `origin` that it came with."""
    setup, settings = state.setup, state.setup.stored_settings
    ledger = _with_fields_of(Ledger(), state.ledger, (*_OF_ONE_SESSION, "skipped_reports"))
    ledger.epoch, ledger.stamps, ledger.origin = epoch, [epoch], ledger.origin or settings
    ledger.created_at = ledger.updated_at = now
    ledger.stepped_at = ledger.seconds_per_step = ledger.pause = None
    ledger.copied_settings = None if ledger.origin == settings else settings
    if setup.mode:
        ledger = replace(_without_workers(ledger), team=Team(ledger.step))
    state = State(setup, ledger, state.loaded, epoch)
    if key:
        remember_key(state, key.text)
    return state


def as_same_session(state: State, epoch: str, now: float, key: RequestKey | None = None) -> State:
    """A session that goes on from a state `with_identity`. Only its epoch is new."""
    ledger = state.ledger.editable_copy()
    ledger.epoch, ledger.stamps = epoch, ledger.stamps or [epoch]
    ledger.origin = ledger.origin or state.setup.stored_settings
    ledger.created_at = min(ledger.created_at or now, now)
    ledger.updated_at = min(ledger.updated_at or now, now)
    ledger.stepped_at = ledger.stepped_at and min(ledger.stepped_at, now)
    membership.set_clock_back(ledger, now)
    state = State(state.setup, ledger, state.loaded, epoch)
    if key:
        remember_key(state, key.text)
    return state


def changed(
    state: State, changes: Mapping[str, Any], limits: Limits, is_copy: bool = False
) -> tuple[Setup, Progress]:
    """The setup and the schedule's progress that these changes lead to. A copy is cut anew."""
    for name in OF_CREATION:
        if name in changes:
            raise Invalid(f"{name} is not a setting that can be changed.")
    before, old = state.setup, state.setup.settings
    new = old.changed(changes)
    if is_copy and (old.shards > 1 or new.shards > 1):
        setup = for_new_session(before.layout, before.ordered, new, [before])
    else:
        setup = before.with_settings(new)
    privacy.check_succession(old, new)
    setup.check(limits)
    privacy.check_waiting(old, new, state.ledger)
    setup.check_effects(state.setup)
    if state.ledger.window.count and setup.keeps_each_gradient != state.setup.keeps_each_gradient:
        raise Conflict(
            f"reduce cannot change from {old.reduce.name} to {new.reduce.name} while gradients are "
            "accumulating, since only one of them keeps each gradient. Change it after an update."
        )
    if state.loaded:
        _require_inside(state, setup)
    has_new_lr = new.optimizer.lr != old.optimizer.lr or sets_lr(changes)
    return setup, new.schedule.carried_over(old.schedule, state.ledger.progress, has_new_lr)


def forked(source: State, changes: Mapping[str, Any], limits: Limits) -> State:
    """Of a session that has no shards, into one that has none."""
    state = fork_without_tensors(source, changes, limits)
    return state._replace(
        loaded=_carried_over(source, source.tensors.copy(source.setup), state.setup)
    )


def forked_through(source: State, state: State, checkpoint: Checkpoint) -> State:
    """Give `state`, from `fork_without_tensors`, the arrays in a checkpoint of `source`."""

    def tensors_for(setup: Setup) -> Tensors:
        saved = checkpoint.state(setup.with_settings(source.setup.settings))
        _require_inside(saved, setup)
        return _carried_over(source, saved.tensors, setup)

    setup = state.setup
    return state._replace(
        loaded=SlicedTensors(setup, tensors_for) if setup.is_sharded else tensors_for(setup)
    )


def _carried_over(source: State, tensors: Tensors, setup: Setup) -> Tensors:
    tensors.reconfigure(setup)
    tensors.window = [] if source.setup.privacy or setup.privacy else tensors.window
    return tensors


def _require_inside(state: State, setup: Setup) -> None:
    is_new = setup.settings.bounds != state.setup.settings.bounds
    if setup.bounding and is_new and state.ledger.has_params:
        state.tensors.require_inside(setup)
        if state.ledger.descent and state.ledger.descent.best_loss is not None:
            advice = "That is at the best point so far. PUT params first, which forgets it."
            setup.bounding.require_inside(state.tensors.named[BEST], advice)


def fork_without_tensors(source: State, changes: Mapping[str, Any], limits: Limits) -> State:
    changes = next_rate.resolved(source, changes)
    # Both sessions would release a waiting gradient, each with noise of its own.
    if source.setup.privacy or changes.get("privacy"):
        source = source._replace(ledger=privacy.without_gradients(source.ledger))
    setup, progress = changed(source, changes, limits, is_copy=True)
    ledger = without_round(source.ledger)
    ledger = _without_workers(ledger) if source.setup.mode else ledger
    # The fork's origin is the source's with the same changes, so the source's script can join it.
    origin = {}
    with suppress(Invalid):  # The changes may fit only the settings of today.
        origin = setup.with_settings(Settings.read(ledger.origin).changed(changes)).stored_settings
    descent = carried_over(ledger.descent, source.setup.goal, setup.goal)
    ledger = replace(ledger, progress=progress, origin=origin, descent=descent)
    return State(setup, ledger)


def imported(checkpoint: Checkpoint, with_identity: bool = False) -> tuple[State, History]:
    state = checkpoint.state(checkpoint.setup)
    state, history = checkpoint.resumed(state, state.ledger.step, state.ledger, History())
    return checkpoint.with_identity(state) if with_identity else state, history


def restored_over(
    live: State, live_history: History, checkpoint: Checkpoint, setup: Setup
) -> tuple[State, History, int]:
    """The checkpoint's state, with the identity and workers of `live`; and the step to go on at."""
    state = checkpoint.state(setup)
    step = max(live.ledger.step, state.ledger.step) + 1
    if setup.policy.history_counts_rounds:
        lag = step - state.ledger.history_step
        state = state._replace(ledger=replace(state.ledger, history_lag=lag))
    state, history = checkpoint.resumed(state, step, live.ledger, live_history)
    ledger = replace(state.ledger, spending=joined(live.ledger.spending, state.ledger.spending))
    ledger = _with_fields_of(live.ledger, ledger, _KEPT_BY_RESTORE)
    return state._replace(ledger=ledger), history, step


def has_tags(state: State, tags: Tags) -> bool:
    """Whether a PATCH of these would change nothing."""
    own = state.setup.settings.tags
    if isinstance(own, dict) and isinstance(tags, dict):
        return tags.items() <= own.items()
    return tags in (None, own)


def check_joins(state: State, wanted: Setup, ignored: Collection[str] = ("tags",)) -> None:
    advice = "The id is taken: to join that session, repeat its creation; or use another id."
    state.setup.require_same_tensors(wanted, advice)
    if state.setup.ordered and wanted.ordered and state.setup.layout.names != wanted.layout.names:
        raise Conflict(f"shapes lists the tensors in another order than the session's. {advice}")
    privacy.check_joiner(state.setup.settings, wanted.settings)
    earlier = filter(None, (state.ledger.origin, state.ledger.copied_settings))
    setups = [*(state.setup.with_settings(Settings.read(each)) for each in earlier), state.setup]
    for name, theirs in wanted.shown_settings.items():
        ours = [each.shown_settings[name] for each in setups]
        if name not in ignored and (difference := _difference(name, theirs, ours)):
            raise Conflict(f"{difference}. {advice}")


def _difference(name: str, theirs: Any, ours: list[Any]) -> str | None:
    """A joiner may give each option as any of `ours` has it: from the creation to now."""
    if theirs in ours:
        return None
    objects = [each for each in ours if isinstance(each, dict)] if isinstance(theirs, dict) else []
    alike = [
        each for each in objects if all(each.get(k) == theirs.get(k) for k in ("name", "mode"))
    ]
    if alike := alike or objects[:1]:
        found = (
            _difference(f"{name}.{key}", theirs.get(key), [each.get(key) for each in alike])
            for key in alike[0] | theirs
        )
        return next(filter(None, found), None)
    changed = f" and is {quoted(ours[-1])} now" * (ours[-1] != ours[0])
    return f"{name} was {quoted(ours[0])} at creation{changed}, not {quoted(theirs)}"


def _with_fields_of(source: Ledger, ledger: Ledger, names: tuple[str, ...]) -> Ledger:
    return replace(ledger, **{name: getattr(source, name) for name in names})


def _without_workers(ledger: Ledger) -> Ledger:
    """Their resends could not be told from new gradients, so they count as late."""
    return replace(ledger, members={}, first_heard_at=None, replaced_at=ledger.step)

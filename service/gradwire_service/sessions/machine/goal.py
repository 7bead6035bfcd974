"""What a session that looks for a minimum is after: its objective, its solver and when to stop."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from gradwire.protocol.errors import Invalid
from gradwire.protocol.layout import Indices, Layout
from gradwire_service.optim import SCHEDULES, Average, Rule, Tolerances
from gradwire_service.optim.aggregator import BatchAggregator
from gradwire_service.sessions.config.settings import Settings, Stop
from gradwire_service.sessions.machine.objective import Objective
from gradwire_service.sessions.records.descent import Descent

_NO_SCHEDULE = SCHEDULES["constant"].model_validate({}).model_dump()
_MOST_NEW_VECTORS, _MOST_NEW_SMALL_BYTES = 4, 1 << 20  # What one move may add to a memory.


class Goal:
    """Only a session with `stop`, or whose optimizer has a solver, has one."""

    def __init__(
        self, layout: Layout, settings: Settings, rules: Sequence[Rule], group_of: Indices
    ) -> None:
        self._layout, self._settings, self._rule = layout, settings, settings.optimizer
        self.objective = Objective(layout, rules, group_of)
        self.stop = settings.stop or Stop.model_construct()
        self.tolerances = Tolerances(self.stop.gtol, self.stop.ftol)
        self.solver = None if _obstacle_to_solving(settings) else self._rule.solver()
        self.needs_solver = self._rule.needs_solver
        self.follows_every_step = self.needs_solver or settings.stop is not None
        """If not, it is a `newton` session, which has a goal only once a step carries `loss`."""

    @classmethod
    def of(
        cls, layout: Layout, settings: Settings, rules: Sequence[Rule], group_of: Indices
    ) -> "Goal | None":
        may_solve = settings.optimizer.solver() and not _obstacle_to_solving(settings)
        return cls(layout, settings, rules, group_of) if settings.stop or may_solve else None

    def solves_with(self, options: Sequence[Mapping[str, Any]]) -> bool:
        """Whether the solver can take a step that has these options of its own."""
        return self.solver is not None and all(
            getattr(self._rule, key, None) == value for own in options for key, value in own.items()
        )

    @property
    def held_bytes(self) -> int:
        """The best point, and the solver's memory."""
        layout = self._layout
        of_solver = self.solver.held_bytes(layout.size, layout.dtype.itemsize) if self.solver else 0
        return layout.nbytes + of_solver

    @property
    def working_bytes(self) -> int:
        layout, solver = self._layout, self.solver
        of_solver = solver.working_bytes(layout.size, layout.dtype.itemsize) if solver else 0
        return 2 * layout.nbytes + of_solver

    @property
    def recorded_bytes(self) -> int:
        """What one event holds at most: the deltas, and what is new in the solver's memory."""
        size = self._layout.size
        extras = sum(extra.nbytes(size) for extra in self._rule.extras)
        new = _MOST_NEW_VECTORS * 8 * size + extras + _MOST_NEW_SMALL_BYTES
        return min(self.held_bytes, self._layout.nbytes + new)


def carried_over(descent: Descent | None, old: Goal | None, new: Goal | None) -> Descent | None:
    """What a run keeps when its settings change."""
    if descent is None or not (old and new):
        return descent and Descent(descent.steps)
    was, now = old._settings, new._settings
    has_new_path = was.optimizer != now.optimizer or was.bounds != now.bounds
    goes_on = descent.ending and (has_new_path or was.stop != now.stop)
    # A rule's losses may have been those of mini-batches, which a solver's cannot compete with.
    needs_exact_losses = new.solver and not old.solver
    if goes_on or needs_exact_losses or not new.objective.is_same_as(old.objective):
        return Descent(descent.steps)
    return replace(descent, is_searching=False) if has_new_path or not new.solver else descent


def check_goal(settings: Settings, used_rules: Sequence[Rule]) -> None:
    """Refuse a solver, or a `stop`, that cannot work with the other settings."""
    rule, workers = settings.optimizer, settings.workers
    for other in used_rules:
        if other.needs_solver and not rule.needs_solver:
            raise Invalid(f"{other.name} moves all tensors together, so no group can name it.")
    if rule.needs_solver and (obstacle := _obstacle_to_solving(settings)):
        raise Invalid(f"{rule.name} cannot be used with {obstacle}.")
    if not settings.stop:
        return
    if workers and workers.mode == "population":
        raise Invalid("stop cannot be used with a population, whose rounds each have other data.")
    if workers and workers.mode != "sync":
        raise Invalid(
            f"stop cannot be used with {workers.mode} workers, whose losses and gradients are "
            "from points that the session has left. Use sync workers."
        )
    if settings.wire:
        raise Invalid("stop cannot be used with a wire, since it needs exact gradients and deltas.")
    if settings.stop.gtol is not None and settings.clip and settings.clip.each:
        raise Invalid("stop.gtol cannot be used with clip.each, which makes any slope look small.")
    if len({each.maximize for each in used_rules if not isinstance(each, Average)}) > 1:
        raise Invalid("stop cannot tell which point is best if only some groups maximize.")


def _obstacle_to_solving(settings: Settings) -> str | None:
    """A solver needs the exact loss and gradient of one function, and must choose each step."""
    rule, workers = settings.optimizer, settings.workers
    obstacles = {
        "groups: it moves all tensors together": settings.groups,
        "a schedule: it has no rate": settings.schedule.model_dump() != _NO_SCHEDULE
        or rule.lr != 1,
        "clip: it needs the true gradient, and backs off by itself": settings.clip,
        "ema: use view=best": settings.ema is not None,
        "a wire: it needs exact gradients and deltas": settings.wire,
        "decoupled_weight_decay, which is the gradient of no loss": (
            rule.decoupled_weight_decay and rule.weight_decay
        ),
        f"reduce: {settings.reduce.name}, which gives the gradient of no loss": isinstance(
            settings.reduce, BatchAggregator
        ),
        "async, ssp or population workers, or a quorum: every step needs the whole loss": (
            workers and (workers.mode != "sync" or workers.fewest != workers.count)
        ),
    }
    return next((obstacle for obstacle, is_met in obstacles.items() if is_met), None)

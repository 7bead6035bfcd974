"""The points that a caller can read, by `view`: each as a copy, with the fields that go with it."""

from collections.abc import Callable

from gradwire.protocol.errors import Conflict
from gradwire.protocol.layout import Array
from gradwire_service.sessions.arrays import arithmetic
from gradwire_service.sessions.machine import views
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.machine.tensors import BEST

_Point = tuple[Array, views.Document]


def _trained(state: State) -> _Point:
    return arithmetic.copy(state.tensors.optimizer.params), {}


def _to_ship(state: State) -> _Point:
    point, bounding = state.tensors.optimizer.eval_params(), state.setup.bounding
    return bounding.box.clip(point) if bounding else point, {}


def _best(state: State) -> _Point:
    """Until a step has carried a loss, no point is better than the current one."""
    if not state.setup.goal:
        raise Conflict(
            "This session keeps no best point. Give it a stop, such as "
            '"stop":{"max_steps":100000}, and send each step\'s loss.'
        )
    if (loss := views.best_loss(state)) is None:
        return _trained(state)
    return state.tensors.named[BEST], {"loss": loss}  # It never changes in place.


POINTS: dict[str, Callable[[State], _Point]] = {"train": _trained, "eval": _to_ship, "best": _best}

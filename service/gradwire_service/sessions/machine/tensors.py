"""A session's arrays. Only the work that `apply` returns may change them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from gradwire.protocol.layout import Array, Packed
from gradwire_service.optim import Memory, Optimizer
from gradwire_service.sessions.arrays import arithmetic
from gradwire_service.sessions.arrays.vectors import VALUES, Vector
from gradwire_service.sessions.machine import solver_memory
from gradwire_service.sessions.machine.setup import Setup
from gradwire_service.sessions.records.steps import Arrival

if TYPE_CHECKING:
    from gradwire_service.sessions.machine.forecast import Forecast, Share

PARAMS, START, DELTAS = "params", "start/", "deltas/"
ROUNDING_ERROR, BEST = "carry", "best"
NAMED = (ROUNDING_ERROR, BEST)
"""The names that `Tensors.named` may have."""
_ROUND = "round/"


class Tensors:
    def __init__(self, setup: Setup) -> None:
        self.optimizer = new_optimizer(setup)
        self.search_start: Optimizer | None = None
        """The parameters and state that a search returns to."""
        self.named: dict[str, Array] = {}
        """Flat arrays with a value for each parameter. They go when the parameters are replaced."""
        self.memory: Memory = {}
        """The solver's. It goes when the parameters are replaced, or the optimizer changes."""
        self._memory_is_of = setup.settings.optimizer
        self.window: list[Vector] = []
        """The gradients that await an update: each of them, or just their weighted sum."""
        self.round: dict[str, Vector] = {}
        self.deltas: Vector | None = None
        """The deltas that led to the current step, kept to answer a resend."""
        self.basis: str | None = None
        """The basis of any previews that turned out to be the current step's. It is not stored."""
        self.forecasts: WeakKeyDictionary[Share, Forecast] = WeakKeyDictionary()
        """A cache of work on gradients that are still arriving, under each of them."""

    def forecast_of(
        self,
        arrivals: Sequence[Arrival],
        gradients: Sequence[Vector],
        options: list[dict[str, Any]],
    ) -> "Forecast | None":
        for forecast in self._each_forecast():
            if forecast.options == options and forecast.is_of(arrivals, gradients):
                return forecast
        return None

    def has_finished_with(self, gradient: Vector) -> bool:
        return any(each.has_finished_with(gradient) for each in self._each_forecast())

    def _each_forecast(self) -> Iterable["Forecast"]:
        return self.forecasts.values() if self.forecasts else ()  # Even none are slow to iterate.

    def held_in_round(self, arrivals: Sequence[Arrival]) -> list[Vector]:
        return [self.round[arrival.worker] for arrival in arrivals if not arrival.diverged]

    def latest_deltas(self) -> Vector | None:
        return self.deltas

    def latest_basis(self) -> str | None:
        return self.basis

    def copy_params(self) -> Vector:
        optimizer = self.optimizer
        return Vector(Packed(optimizer.layout.everything, arithmetic.copy(optimizer.params)))

    def require_inside(self, setup: Setup) -> None:
        """Refuse new settings whose bounds the parameters are outside of."""
        assert setup.bounding
        for optimizer in filter(None, (self.optimizer, self.search_start)):
            setup.bounding.require_inside(optimizer.params, "PUT params inside them first.")

    def drop_forecasts(self) -> None:
        """Call this with any change to the optimizer or the window, which they were made from."""
        self.basis = None
        if self.forecasts:
            self.forecasts.clear()

    def reconfigure(self, setup: Setup) -> None:
        self.drop_forecasts()
        for optimizer in filter(None, (self.optimizer, self.search_start)):
            optimizer.reconfigure(setup.rules, setup.group_of, setup.settings.ema)
        if not (
            setup.goal and setup.goal.solver and setup.settings.optimizer == self._memory_is_of
        ):
            self.memory, self._memory_is_of = {}, setup.settings.optimizer
        if not setup.goal:
            self.named.pop(BEST, None)

    def return_to_start(self) -> None:
        if self.search_start:
            _assign(self.optimizer, _arrays_of(self.search_start))
            self.named.pop(ROUNDING_ERROR, None)

    def copy(self, setup: Setup) -> "Tensors":
        """Without the open round, and sharing nothing that changes in place."""
        copy = Tensors(setup)
        _assign(copy.optimizer, _arrays_of(self.optimizer))
        copy.search_start = self.search_start and new_optimizer(
            setup, _arrays_of(self.search_start)
        )
        copy.named = {name: arithmetic.copy(array) for name, array in self.named.items()}
        copy.window, copy.memory = self.window, self.memory
        return copy

    def places(self) -> dict[str, Array]:
        """The arrays that change in place, by their names in a snapshot."""
        return _arrays_of(self.optimizer)

    def stored_arrays(self) -> dict[str, Array]:
        arrays = self.places() | self.named | solver_memory.stored(self.memory)
        if self.search_start:
            arrays |= {START + name: array for name, array in _arrays_of(self.search_start).items()}
        vectors = {folder_of("window", place): each for place, each in enumerate(self.window)}
        vectors |= {DELTAS: self.deltas} if self.deltas else {}
        vectors |= {f"{_ROUND}{worker}/": gradient for worker, gradient in self.round.items()}
        for prefix, vector in vectors.items():
            arrays |= vector.stored_arrays(prefix)
        return arrays

    def load(self, setup: Setup, arrays: Mapping[str, Array]) -> None:
        """Take a snapshot's arrays, as bytes. Those among `places` are there already."""
        layout = setup.layout
        self.named = {name: arrays[name].view(layout.dtype) for name in NAMED if name in arrays}
        self.memory = solver_memory.stored_in(arrays)
        if START + PARAMS in arrays:
            self.search_start = new_optimizer(setup, {n: arrays[START + n] for n in self.places()})
        while held := Vector.stored_in(arrays, layout, folder_of("window", len(self.window))):
            self.window.append(held)
        self.deltas = Vector.stored_in(arrays, layout, DELTAS)
        for name in arrays:
            if name.startswith(_ROUND) and (prefix := name.removesuffix(VALUES)) != name:
                gradient = Vector.stored_in(arrays, layout, prefix)
                assert gradient
                self.round[prefix[len(_ROUND) : -1]] = gradient


def folder_of(name: str, place: int) -> str:
    """Where one of a list of vectors is stored: "window/", then "window.1/" and so on."""
    return f"{name}.{place}/" if place else f"{name}/"


def new_optimizer(setup: Setup, arrays: Mapping[str, Array] = {}) -> Optimizer:
    optimizer = Optimizer(setup.layout, setup.rules, setup.group_of, setup.settings.ema)
    _assign(optimizer, arrays)
    return optimizer


def _arrays_of(optimizer: Optimizer) -> dict[str, Array]:
    state = {f"state/{name}": array for name, array in optimizer.arrays().items()}
    return {PARAMS: optimizer.params, **state}


def _assign(optimizer: Optimizer, arrays: Mapping[str, Array]) -> None:
    places = _arrays_of(optimizer)
    for name, array in arrays.items():
        places[name][...] = array.view(places[name].dtype)

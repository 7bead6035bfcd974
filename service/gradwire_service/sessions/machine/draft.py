"""The work on arrays that leads from some gradients to an update. It changes nothing."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from gradwire.protocol.codecs import BLOCK
from gradwire.protocol.errors import Invalid
from gradwire.protocol.layout import Array
from gradwire_service.sessions.arrays import arithmetic
from gradwire_service.sessions.arrays.vectors import Vector
from gradwire_service.sessions.machine import window
from gradwire_service.sessions.machine.preview import Preview
from gradwire_service.sessions.machine.rounding import NEIGHBOURS, with_error
from gradwire_service.sessions.machine.shards.questions import Purpose, Verdict
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.records.steps import Arrival, Hyperparameters


class Draft:
    """The one gradient that some gradients make, and what an update on it would do.

    Attributes:
        prepared: What `apply` can use of this work.
        arrays: What the event must record.
    """

    def __init__(
        self,
        state: State,
        purpose: Purpose,
        arrivals: Sequence[Arrival],
        gradients: Sequence[Vector],
        known_norm: float | None = None,
        given: Mapping[str, Array] = {},
    ) -> None:
        """`known_norm` is that of a lone gradient, and `given` has results that are known."""
        self._state = state
        self._of_gradient = self.arrays = given
        self.prepared: Preview | list[Vector] | None = None
        self._forecast: Preview | None = None
        self._begun: Preview | None = None
        self._sources: Sequence[Vector] = ()
        if purpose == "gather":
            self.prepared = window.gather(state, arrivals, gradients, given)
            self.gradient = self.prepared[-1]
        elif purpose == "check":
            self.gradient = gradients[0]
        elif purpose == "alone":
            clipped = window.clipped(state.setup, gradients, given)[0]
            factor = window.lone_factor(state.setup, arrivals[0].weight)
            self.gradient = arithmetic.weighted_sum([arithmetic.Term(clipped, factor)])
        else:
            self.gradient = self._combined(arrivals, gradients)
            # A lossy body cannot hold rows.
            self._sources = () if self.gradient.packed.selection.rows else gradients
        self._known_norm = known_norm if self.gradient is gradients[0] else None

    @property
    def values(self) -> Array:
        return self.gradient.packed.values

    @property
    def is_lossy(self) -> bool:
        return self._state.setup.rounds_deltas_of(self._sources)

    @property
    def seams(self) -> tuple[int, int]:
        if not self.is_lossy:
            return 0, 0
        wiring, selection = self._state.setup.wiring, self.gradient.packed.selection
        return wiring.delta_coding(selection, self._sources).seams

    def norm(self) -> float:
        if self._known_norm is not None:
            return self._known_norm
        return self._state.setup.norm(self.gradient.packed).finish()

    def clamped_norm(self) -> float:
        setup = self._state.setup
        return setup.norm(self.gradient.packed, setup.clip_value).finish()

    def culprit(self) -> str | None:
        return self.gradient.first_non_finite()

    def check_plan(self, hyperparameters: Hyperparameters) -> None:
        """Refuse options or rows that a rule cannot take."""
        Preview(self._state, self.gradient, hyperparameters)

    def attempt(self, hyperparameters: Hyperparameters, neighbours: Array | None = None) -> Verdict:
        preview = self._solved(hyperparameters)
        if neighbours is not None:
            preview.recorded = {**preview.recorded, NEIGHBOURS: neighbours}
        preview.finish()
        self.prepared, self.arrays = preview, {**self._of_gradient, **preview.to_record}
        if preview.is_finite:
            return Verdict(preview.squares, damping=preview.damping)
        largest = 0.0, ""
        if len(sizes := abs(self.values)):
            largest = (
                float(sizes.max()),
                self.gradient.packed.selection.name_at(int(sizes.argmax())),
            )
        return Verdict(preview.squares, False, preview.deltas.first_non_finite(), largest)

    def foreseen(self) -> tuple[Hyperparameters, Verdict] | None:
        """The `attempt` that a forecast has begun, if there is one."""
        if (begun := self._forecast) is None:
            return None
        return begun.hyperparameters, self.attempt(begun.hyperparameters)

    def edges(self, hyperparameters: Hyperparameters) -> tuple[bytes, bytes]:
        """This slice's values in its two seams, as the codec is to be given them."""
        before, after = self.seams
        plain = Preview(self._state, self.gradient, replace(hyperparameters, lossy=False))
        plain.recorded = self._solved(hyperparameters).recorded
        plain.finish()
        values = with_error(self._state.tensors, plain.deltas.packed)
        last = (before + len(values)) % BLOCK if after else 0
        return values[: -before % BLOCK].tobytes(), values[max(0, len(values) - last) :].tobytes()

    def _combined(self, arrivals: Sequence[Arrival], gradients: Sequence[Vector]) -> Vector:
        state = self._state
        options = window.options_for(state, arrivals) if state.tensors.forecasts else None
        if options is not None and (
            forecast := state.tensors.forecast_of(arrivals, gradients, options)
        ):
            self._forecast = self._begun = forecast.preview
            return forecast.sum.finish()
        combined, arrays = window.combine(state, arrivals, gradients, self.arrays)
        if arrays:
            self._of_gradient = self.arrays = {**self.arrays, **arrays}
        return combined

    def _solved(self, hyperparameters: Hyperparameters) -> Preview:
        setup, gradient, begun = self._state.setup, self.gradient, self._begun
        for name in setup.extras.keys() - gradient.extras.keys() if setup.extras else ():
            user = next(rule.name for rule in setup.used_rules if setup.extras[name] in rule.extras)
            raise Invalid(f"The optimizer changed to {user} after a gradient came with no {name}.")
        if not (begun and begun.gradient is gradient and begun.hyperparameters == hyperparameters):
            begun = Preview(self._state, gradient, hyperparameters, self._sources)
            begun.solve()
            self._forecast = None
        self._begun = begun
        return begun

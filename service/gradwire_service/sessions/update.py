"""What one combined gradient would do, worked out without changing anything."""

import math
from collections.abc import Mapping

from gradwire.protocol import buffers
from gradwire.protocol.layout import Array, Packed
from gradwire_service.optim import Optimizer, sum_of_squares
from gradwire_service.sessions import arithmetic
from gradwire_service.sessions.events import Terms
from gradwire_service.sessions.setup import Setup
from gradwire_service.sessions.vectors import Coded, Vector

_SLAB = 1 << 18
_LARGEST_ROUNDED = 1e30  # Below this, rounding a delta cannot tip a parameter over to infinity.


class Update:
    """Elementwise rules can be previewed a stretch at a time, as the gradient arrives."""

    def __init__(
        self,
        setup: Setup,
        optimizer: Optimizer,
        carry: Array | None,
        gradient: Vector,
        terms: Terms,
    ) -> None:
        """`carry` is what the wire has rounded away from earlier deltas."""
        selection = gradient.packed.selection
        self.terms = terms
        self.gradient = gradient
        self.deltas = Vector.blank(selection, setup.wire if terms.lossy else None)
        self.recorded: Mapping[str, Array] = {}
        self.finite = True
        self._optimizer = optimizer
        self._plan = optimizer.plan(
            selection,
            rules=setup.rules_with(terms.options),
            rates=terms.rates,
            clip_value=setup.clip_value,
            clip_factor=terms.clip_factor,
        )
        self._previewed: dict[int, int] = {}
        self._squares = 0.0
        if terms.lossy:
            self._owed = carry
            if carry is not None and not selection.is_everything:
                self._owed = arithmetic.gather(
                    Packed(setup.layout.everything, carry), selection
                ).values
            self.carry = Packed(selection, buffers.empty(selection.size, setup.layout.dtype))

    @property
    def norm(self) -> float | None:
        return math.sqrt(self._squares) if math.isfinite(self._squares) else None

    @property
    def is_finished(self) -> bool:
        previewed = sum(stop - start for start, stop in self._previewed.items())
        return previewed == len(self.deltas.packed.values)

    def solve(self) -> float | None:
        """Do the part that another CPU might round otherwise. Returns any damping used."""
        gradient = self.gradient
        extras = {} if gradient.hessian is None else {"hessian": gradient.hessian}
        solution = self._optimizer.solve(self._plan, gradient.packed.values, extras)
        self.recorded = solution.arrays
        return solution.damping

    def preview(self, start: int, stop: int) -> None:
        if start in self._previewed:
            return
        self._previewed[start] = stop
        gradient, deltas = self.gradient.packed.values, self.deltas.packed.values
        slab = _SLAB if self._plan.elementwise else stop or 1
        for first in range(start, stop, slab):
            last = min(first + slab, stop)
            self.finite &= self._optimizer.preview(
                self._plan, gradient, deltas, first, last, self.recorded
            )
            if self.deltas.coded:
                self._round(self.deltas.coded, first, last)
            self._squares += sum_of_squares(deltas, first, last)
        if self.deltas.coded:
            self.finite &= self._squares < _LARGEST_ROUNDED**2

    def finish(self) -> None:
        """Preview the stretches that are left."""
        done, size = 0, len(self.deltas.packed.values)
        for start, stop in [*sorted(self._previewed.items()), (size, size)]:
            if done < start:
                self.preview(done, start)
            done = stop

    def apply(self) -> None:
        gradient, deltas = self.gradient.packed.values, self.deltas.packed.values
        self._optimizer.apply(self._plan, gradient, self.recorded, deltas)

    def _round(self, coded: Coded, start: int, stop: int) -> None:
        deltas = self.deltas.packed.values[start:stop]
        coded.wire.encode_with_feedback(
            deltas,
            coded.span(start, stop),
            error=None if self._owed is None else self._owed[start:stop],
            new_error=self.carry.values[start:stop],
            rounded=deltas,
        )

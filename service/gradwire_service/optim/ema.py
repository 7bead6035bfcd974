"""An exponential moving average of the parameters that costs only what an update touches.

After every update, average += (1 - decay) (w - average), for every parameter. While w stands
still, n such steps are one step with decay ** n. So a tensor or row is brought up to date only
just before it moves, or when the average is read. A tensor's `age` counts the updates since that
was last done for all of it, and a row's `mark` is the age at which it was done for that row.
"""

import numpy as np

from gradwire.protocol.layout import Array, Layout
from gradwire_service.optim.kernels.abi import CStruct, EmaArrays, Variant
from gradwire_service.optim.kernels.library import kernel
from gradwire_service.optim.plan import Plan, segment_table
from gradwire_service.optim.slot_arrays import aligned_zeros


class Ema:
    def __init__(self, layout: Layout, params: Array, decay: float) -> None:
        self._layout, self._params, self._decay = layout, params, decay
        sized = zip(layout.shapes, layout.sizes.tolist(), strict=True)
        rows = [(*shape, 1)[0] if size else 0 for shape, size in sized]
        self._first_rows = np.cumsum([0, *rows], dtype=np.int64)
        self._values = aligned_zeros(layout.size, layout.dtype)
        self._values[:] = params
        self._ages = np.zeros(len(layout), np.int64)
        self._marks = np.zeros(self._first_rows[-1], np.int64)
        self._struct = self._as_struct(self._values, self._ages, self._marks)

    def before_update(self, plan: Plan) -> None:
        self._catch_up(self._struct, plan.segments, plan.selection.size)
        self._ages += 1

    def before_move(self) -> None:
        """Before all parameters change at once."""
        self._catch_up_all()
        self._ages += 1

    def set_decay(self, decay: float) -> None:
        if decay != self._decay:
            self._catch_up_all()
            self._decay = decay

    def move(self, values: Array) -> None:
        """Restarts the averages of those parameters that `values` is about to change."""
        np.copyto(self._values, values, where=values != self._params)

    def read(self) -> Array:
        values = self._values.copy()
        copies = self._as_struct(values, self._ages.copy(), self._marks.copy())
        self._catch_up(copies, segment_table(self._layout.everything), self._layout.size)
        return values

    def arrays(self) -> dict[str, Array]:
        return {"ema": self._values, "ema_age": self._ages, "ema_mark": self._marks}

    def named_arrays(self) -> dict[str, Array]:
        named = {}
        for tensor, (name, values) in enumerate(self._layout.split(self._values).items()):
            named[f"ema/{name}"] = values
            named[f"ema_age/{name}"] = self._ages[tensor, ...]
            named[f"ema_mark/{name}"] = self._marks[slice(*self._first_rows[tensor : tensor + 2])]
        return named

    def _as_struct(self, values: Array, ages: Array, marks: Array) -> CStruct:
        offsets = self._layout.offsets
        return CStruct(EmaArrays(self._params, values, ages, marks, self._first_rows, offsets))

    def _catch_up_all(self) -> None:
        self._catch_up(self._struct, segment_table(self._layout.everything), self._layout.size)

    def _catch_up(self, averages: CStruct, segments: CStruct, size: int) -> None:
        run = kernel(Variant("catch_up", (), self._layout.dtype.char), size)
        run(averages, segments, self._decay)

import math
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from gradwire.protocol.layout import Array, Shape
from gradwire_service.optim.fields import Decoupled, Rate
from gradwire_service.optim.kernels.library import rms
from gradwire_service.optim.kernels.maths import power
from gradwire_service.optim.matrix_rule import Draft, MatrixRule

_NonNegative = Annotated[float, Field(ge=0)]

_SHORT_ROW = 8


def _mean(values: Array, axis: int) -> Array:
    """NumPy's sums, unlike its matrix products, add in one order on every CPU."""
    mean: Array = values.sum(axis, keepdims=True) / values.shape[axis]
    return mean


def _matrices(values: Array) -> Array:
    return values.reshape(-1, *values.shape[-2:])


def _order_for(values: Array) -> Literal["C", "F"]:
    """Short inner loops are slow in NumPy, so a convolution's inner loop is over its matrices."""
    return "F" if values.shape[-1] < _SHORT_ROW and values.ndim > 2 else "C"


class Adafactor(MatrixRule):
    """RMSProp that keeps only a row and a column of squares for each matrix.

        v = the average of g², with weight t ^ beta2_decay; for a matrix, row column / mean(row)
        u = g / max(√v, eps[0])
        delta = -min(lr, 1 / √t) max(eps[1], rms(w)) u / max(1, rms(u) / d)

    Shazeer and Stern 2018, "Adafactor: adaptive learning rates with sublinear memory cost".
    """

    name: Literal["adafactor"] = "adafactor"
    lr: Rate = 1e-2
    decoupled_weight_decay: Decoupled = True
    beta2_decay: float = Field(-0.8, le=0, description="How fast v stops forgetting.")
    eps: tuple[_NonNegative | None, _NonNegative] = Field(
        (None, 1e-3), description="The least √v (null: the dtype's epsilon), and the least rms(w)."
    )
    d: float = Field(1.0, ge=1, description="The largest rms of u.")

    needs_params: ClassVar = True

    def summaries(self, shape: Shape) -> dict[str, Shape]:
        if len(shape) < 2:
            return {"variance": shape}
        return {"row_var": (*shape[:-1], 1), "col_var": (*shape[:-2], 1, shape[-1])}

    def summarise(self, draft: Draft) -> dict[str, Array]:
        g, weight = draft.values, power(1 / draft.step, -self.beta2_decay)
        if g.ndim < 2:
            means = {"variance": np.square(g)}
        else:
            squares = np.square(_matrices(g), order=_order_for(g))
            means = {"row_var": _mean(squares, -1), "col_var": _mean(squares, -2)}
        return {
            name: old + weight * (means[name].reshape(old.shape) - old)
            for name, old in draft.summaries.items()
        }

    def refine(self, draft: Draft) -> None:
        u = draft.values
        eps = float(np.finfo(u.dtype).eps) if self.eps[0] is None else self.eps[0]
        eps = max(eps, float(np.finfo(u.dtype).smallest_normal))  # So that 0 / 0 is 0.
        if u.ndim < 2:
            u /= np.maximum(np.sqrt(draft.summaries["variance"]), eps)
        else:
            order = _order_for(u)
            rows = np.asarray(_matrices(draft.summaries["row_var"]), order=order)
            columns = np.asarray(_matrices(draft.summaries["col_var"]), order=order)
            rows = rows / np.maximum(_mean(rows, -2), eps)
            root = np.multiply(np.sqrt(rows), np.sqrt(columns), order=order)
            np.divide(_matrices(u), np.maximum(root, eps, out=root), out=_matrices(u), order=order)
        size = min(draft.lr, 1 / math.sqrt(draft.step)) * max(self.eps[1], rms(draft.params))
        u *= -size / max(1.0, rms(u) / self.d)

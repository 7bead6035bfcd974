"""Rules that size each tensor's step by the tensor's own norm."""

import math
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from gradwire.protocol.layout import Array, Shape
from gradwire_service.optim.kernels.library import sum_of_squares
from gradwire_service.optim.kernels.maths import power, ratio
from gradwire_service.optim.rule import Decoupled, Draft, Eps, Floats, Rate, Rule, Tick, Update
from gradwire_service.optim.rules.adam import Moments, corrections, decays, moments

_NonNegative = Annotated[float, Field(ge=0)]

_SHORT_ROW = 8
_FACTORS = ("row_var", "col_var")


def _rms(values: Array) -> float:
    return math.sqrt(sum_of_squares(values, 0, values.size) / values.size)


def _mean(values: Array, axis: int) -> Array:
    """NumPy's sums, unlike its matrix products, add in one order on every CPU."""
    mean: Array = values.sum(axis, keepdims=True) / values.shape[axis]
    return mean


def _matrices(values: Array) -> Array:
    return values.reshape(-1, *values.shape[-2:])


def _order_for(values: Array) -> Literal["C", "F"]:
    """NumPy pays for each innermost loop, so a convolution's tiny matrices go side by side."""
    return "F" if values.shape[-1] < _SHORT_ROW and values.ndim > 2 else "C"


class Lamb(Moments):
    """AdamW with each tensor's step in proportion to its norm, for large batches.

        u = m̂ / (√v̂ + eps) + weight_decay w
        delta = -lr u ‖w‖ / ‖u‖, or -lr u if either norm is 0

    You et al. 2020, "Large batch optimization for deep learning: training BERT in 76 minutes".
    """

    name: Literal["lamb"] = "lamb"
    decoupled_weight_decay: Decoupled = True
    eps: Eps = 1e-6

    elementwise = False
    decays_itself = True

    @property
    def needs_params(self) -> bool:
        return True

    @property
    def family(self) -> str:
        return "adam"

    def coefficients(self, at: Tick) -> Floats:
        first, second = corrections(self.betas, at.step)
        decay = self.weight_decay if self.decoupled_weight_decay else 0.0
        return *decays(self.betas), second / first, self.eps * second, decay

    @staticmethod
    def update(coefficients: Floats, g: float, w: float, state: Floats) -> Update:
        correction, eps, decay = coefficients[3:]
        m, v = moments(coefficients, g, state)
        return correction * ratio(m, math.sqrt(v) + eps) + decay * w, (m, v)

    def refine(self, draft: Draft, summaries: dict[str, Array]) -> None:
        u, of_params, of_u = draft.values, _rms(draft.params), _rms(draft.values)
        u *= -draft.lr * (of_params / of_u if of_params and of_u else 1.0)


class Adafactor(Rule):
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

    elementwise = False

    @property
    def needs_params(self) -> bool:
        return True

    def summaries(self, shape: Shape) -> dict[str, Shape]:
        if len(shape) < 2:
            return {"variance": shape}
        return {"row_var": (*shape[:-1], 1), "col_var": (*shape[:-2], 1, shape[-1])}

    def refine(self, draft: Draft, summaries: dict[str, Array]) -> None:
        u = draft.values
        eps = float(np.finfo(u.dtype).eps) if self.eps[0] is None else self.eps[0]
        eps = max(eps, float(np.finfo(u.dtype).smallest_normal))  # So that 0 / 0 is 0.
        if u.ndim < 2:
            u /= np.maximum(np.sqrt(summaries["variance"]), eps)
        else:
            order = _order_for(u)
            rows, columns = (np.asarray(_matrices(summaries[n]), order=order) for n in _FACTORS)
            rows = rows / np.maximum(_mean(rows, -2), eps)
            root = np.multiply(np.sqrt(rows), np.sqrt(columns), order=order)
            np.divide(_matrices(u), np.maximum(root, eps, out=root), out=_matrices(u), order=order)
        size = min(draft.lr, 1 / math.sqrt(draft.step)) * max(self.eps[1], _rms(draft.params))
        u *= -size / max(1.0, _rms(u) / self.d)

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

"""Adafactor and LAMB in NumPy, as release 0.1.0 ran them. Its journals need these bits."""

import math

import numpy as np

from gradwire_service.optim import RULES, sum_of_squares
from gradwire_service.optim.kernels.maths import power

_SHORT_ROW = 8


def rms(values):
    return math.sqrt(sum_of_squares(values, 0, values.size) / values.size)


def _mean(values, axis):
    """NumPy's sums, unlike its matrix products, add in one order on every CPU."""
    return values.sum(axis, keepdims=True) / values.shape[axis]


def _matrices(values):
    return values.reshape(-1, *values.shape[-2:])


def _order_for(values):
    """Short inner loops are slow in NumPy, so a convolution's inner loop is over its matrices."""
    return "F" if values.shape[-1] < _SHORT_ROW and values.ndim > 2 else "C"


class Adafactor(RULES["adafactor"]):
    def summarise(self, draft):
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

    def refine(self, draft):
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


class Lamb(RULES["lamb"]):
    def refine(self, draft):
        u, of_params, of_u = draft.values, rms(draft.params), rms(draft.values)
        u *= -draft.lr * (of_params / of_u if of_params and of_u else 1.0)


IN_NUMPY = {"adafactor": Adafactor, "lamb": Lamb}

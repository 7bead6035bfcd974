"""What a step's Hessian must be."""

import numpy as np

from gradwire.protocol.errors import Invalid
from gradwire.protocol.layout import Array

# Finite differences leave the two triangles a little apart, and `newton` takes their mean.
_ASYMMETRY = 0.05
_ROUNDING = 1e-6
_ROWS_AT_ONCE = 256


def check(hessian: Array | None) -> None:
    if hessian is None or not np.isfinite(hessian).all():
        raise Invalid("newton needs a finite hessian with each step, n by n over the flat layout.")
    is_triangle = not (np.tril(hessian, -1).any() and np.triu(hessian, 1).any())
    tolerance = _ROUNDING if is_triangle else _ASYMMETRY
    if place := _asymmetry(hessian, tolerance):
        row, column = place
        fix = "Fill both triangles" if is_triangle else "Send the mean of it and its transpose"
        raise Invalid(
            f"hessian must be symmetric, and has {hessian[row, column]:g} at [{row}, {column}] "
            f"and {hessian[column, row]:g} at [{column}, {row}]. {fix}."
        )


@np.errstate(all="ignore")
def _asymmetry(hessian: Array, tolerance: float) -> tuple[int, int] | None:
    """The first entry that is far from its mirror image, for the curvatures that it joins."""
    roots = np.sqrt(abs(hessian.diagonal()))
    noise = _ROUNDING**2 * max(hessian.max(initial=0), -hessian.min(initial=0))
    for start in range(0, len(hessian), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        entries, mirrored = hessian[rows], hessian[:, rows].T
        scale = np.maximum(np.outer(roots[rows], roots), abs(entries + mirrored) / 2)
        if len(far := np.argwhere(abs(entries - mirrored) > tolerance * scale + noise)):
            return start + int(far[0, 0]), int(far[0, 1])
    return None

"""Newton's method, on the caller's Hessian."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal, cast

import numpy as np
from pydantic import Field

from gradwire.protocol.errors import Invalid
from gradwire.protocol.layout import Array, Shape
from gradwire_service.optim.rule import Draft, Rate, Rule

MAX_PARAMETERS = 4096
_LEAST_CURVATURE = 1e-6  # As a share of the greatest.


class Newton(Rule):
    """The step to the bottom of the local quadratic. Each step carries its `hessian`, H.

        delta = -lr (H + damping I)⁻¹ g

    L2 decay adds weight_decay I to H. If the matrix is not positive definite, damping is added
    until its most negative curvature has changed sign, so that the step goes downhill.

    Nocedal and Wright 2006, "Numerical optimization", section 3.4.
    """

    name: Literal["newton"] = "newton"
    lr: Rate = 1.0
    damping: float = Field(0.0, ge=0, description="Added to the Hessian's diagonal.")

    elementwise = False
    solved = True
    needs_hessian = True

    def check(self, shapes: Mapping[str, Shape]) -> None:
        size = sum(map(math.prod, shapes.values()))
        if size > MAX_PARAMETERS:
            raise Invalid(
                f"newton takes at most {MAX_PARAMETERS:,} parameters, and this layout has "
                f"{size:,}: its n² Hessian would need {size * size * 8 // 10**6:,} MB of memory at "
                "every step. Use a first-order optimizer, such as adam."
            )

    @classmethod
    def solve(cls, drafts: Sequence[Draft], hessian: Array | None) -> float:
        if hessian is None:
            raise Invalid("newton needs a hessian with every step, n by n over the flat layout.")
        if not np.isfinite(hessian).all():
            raise Invalid("hessian holds NaN or infinity: send finite numbers.")
        rules = [cast(Newton, draft.rule) for draft in drafts]
        sizes = [draft.values.size for draft in drafts]
        places = np.concatenate([draft.offset + np.arange(draft.values.size) for draft in drafts])
        halves = np.repeat([-0.5 if rule.maximize else 0.5 for rule in rules], sizes)
        matrix = hessian[np.ix_(places, places)] * halves
        matrix += matrix.T
        diagonal = np.diag_indices(len(places))
        matrix[diagonal] += np.repeat([rule._own_curvature() for rule in rules], sizes)
        gradient = np.concatenate([draft.values.ravel() for draft in drafts])
        try:
            extra = 0.0 if _is_positive_definite(matrix) else _extra_damping(matrix)
            matrix[diagonal] += extra
            direction = np.linalg.solve(matrix, gradient)
        except np.linalg.LinAlgError:
            raise Invalid("hessian has values too large or small to solve: rescale it.") from None
        for draft, own in zip(drafts, np.split(direction, np.cumsum(sizes[:-1])), strict=True):
            draft.values[...] = -draft.lr * own.reshape(draft.values.shape)
        return max(rule.damping for rule in rules) + extra

    def _own_curvature(self) -> float:
        return self.damping + (0.0 if self.decoupled_weight_decay else self.weight_decay)


def _is_positive_definite(matrix: Array) -> bool:
    try:
        pivots = np.linalg.cholesky(matrix).diagonal() ** 2
    except np.linalg.LinAlgError:
        return False
    # A singular matrix can pass Cholesky on rounding alone.
    return bool((pivots > 4 * len(matrix) * np.finfo(float).eps * matrix.diagonal()).all())


def _extra_damping(matrix: Array) -> float:
    curvatures = np.linalg.eigvalsh(matrix)
    # With no curvature at all, this leaves gradient descent.
    floor = _LEAST_CURVATURE * abs(curvatures).max() or 1.0
    extra = float(max(-2 * curvatures[0], floor - curvatures[0], 0))
    if not math.isfinite(extra):
        raise np.linalg.LinAlgError
    return extra

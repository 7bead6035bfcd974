import math
from collections.abc import Mapping
from typing import Literal, cast

import numpy as np
from pydantic import Field

from gradwire.protocol.errors import Invalid
from gradwire.protocol.layout import Array, Shape
from gradwire_service.optim.fields import Rate
from gradwire_service.optim.matrix_rule import ROOM, Drafts, MatrixRule
from gradwire_service.optim.rule import Extra
from gradwire_service.optim.solver import Solver
from gradwire_service.optim.solvers.box_quadratic import minimize_in_box
from gradwire_service.optim.solvers.trust_region import TrustRegion

MAX_PARAMETERS = 4096
_LEAST_CURVATURE = 1e-6  # As a share of the greatest.
# Finite differences leave the two triangles a little apart, and `newton` takes their mean.
_ASYMMETRY = 0.05
_ROUNDING = 1e-6
_ROWS_AT_ONCE = 256


def _check_hessian(hessian: Array | None) -> None:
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
    """The first [i, j] that is far from [j, i], relative to their mean or to √|Hᵢᵢ Hⱼⱼ|."""
    roots = np.sqrt(abs(hessian.diagonal()))
    noise = _ROUNDING**2 * max(hessian.max(initial=0), -hessian.min(initial=0))
    for start in range(0, len(hessian), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        entries, mirrored = hessian[rows], hessian[:, rows].T
        scale = np.maximum(np.outer(roots[rows], roots), abs(entries + mirrored) / 2)
        if len(far := np.argwhere(abs(entries - mirrored) > tolerance * scale + noise)):
            return start + int(far[0, 0]), int(far[0, 1])
    return None


# A step holds five copies: one converted to float64, one to be stored, and three while solving.
HESSIAN = Extra("hessian", lambda size: (size, size), working_copies=5, check=_check_hessian)


class Newton(MatrixRule):
    """The step to the bottom of the local quadratic. Each step carries its `hessian`, H.

        delta = -lr (H + damping I)⁻¹ g

    L2 decay adds weight_decay I to H. If the matrix is not positive definite, damping is added
    until its most negative curvature has changed sign, so that the step goes downhill.

    When steps carry `loss` and `lr` is 1, a trust region shortens steps that go too far.

    Nocedal and Wright 2006, "Numerical optimization", section 3.4 and chapter 4.
    """

    name: Literal["newton"] = "newton"
    lr: Rate = 1.0
    damping: float = Field(0.0, ge=0, description="Added to the Hessian's diagonal.")

    extras = (HESSIAN,)

    def check(self, shapes: Mapping[str, Shape]) -> None:
        size = sum(map(math.prod, shapes.values()))
        if size > MAX_PARAMETERS:
            raise Invalid(
                f"newton takes at most {MAX_PARAMETERS:,} parameters, and this layout has "
                f"{size:,}: its n² Hessian would need {HESSIAN.nbytes(size) // 10**6:,} MB of "
                "memory at every step. Use a first-order optimizer, such as adam."
            )

    def solver(self) -> Solver:
        return TrustRegion()

    @classmethod
    def solve(cls, drafts: Drafts, extras: Mapping[str, Array]) -> float:
        hessian = extras[HESSIAN.name]
        if not np.isfinite(hessian).all():  # A sum of finite Hessians can overflow.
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
            if ROOM in extras:
                # The room is for the step after `lr` has scaled it, so that it reaches a bound.
                rates = np.repeat([draft.lr or 1.0 for draft in drafts], sizes)
                direction = -minimize_in_box(matrix, gradient, *extras[ROOM][:, places] / rates)
            else:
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
    # For a Hessian of zeros the floor is 1, which gives gradient descent.
    floor = _LEAST_CURVATURE * abs(curvatures).max() or 1.0
    extra = float(max(-2 * curvatures[0], floor - curvatures[0], 0))
    if not math.isfinite(extra):
        raise np.linalg.LinAlgError
    return extra

import math
from typing import Literal, NamedTuple

import numpy as np
from pydantic import Field

from gradwire.protocol.layout import Array, Shape
from gradwire_service.optim.fields import Beta, Betas, Decoupled, Eps, Rate, WeightDecay
from gradwire_service.optim.numpy_rule import NumpyRule
from gradwire_service.optim.rule import StepInfo
from gradwire_service.optim.rules.adam import corrections


class _Factor(NamedTuple):
    """One axis's share of the preconditioner. Both matrices are views of the state."""

    axis: int
    gram: Array
    basis: Array  # Estimates of the eigenvectors of `gram`, as columns, the strongest first.


class Soap(NumpyRule):
    """Adam in the eigenbasis of Shampoo's preconditioner. For a matrix G:

        m = β₁ m + (1 - β₁) G
        v = β₂ v + (1 - β₂) (Q₁ᵀ G Q₂)²
        delta = -lr √(1 - β₂ᵗ⁻¹) / (1 - β₁ᵗ⁻¹) Q₁ (Q₁ᵀ m Q₂ / (√v + eps)) Q₂ᵀ
        Q₁, Q₂ follow the eigenvectors of the moving averages of G Gᵀ and Gᵀ G

    A tensor's first gradient only sets the bases, so that update is weight decay alone. Other
    ranks have a basis for each axis, and vectors by default have none. An axis of length n keeps
    2 n² values: `GG` holds the averages and `Q` the bases, flat and one axis after another.

    Vyas et al. 2024, "SOAP: improving and stabilizing Shampoo using Adam".
    """

    name: Literal["soap"] = "soap"
    lr: Rate = 3e-3
    weight_decay: WeightDecay = 1e-2
    decoupled_weight_decay: Decoupled = True
    betas: Betas = (0.95, 0.95)
    eps: Eps = 1e-8
    shampoo_beta: Beta | None = Field(
        None, description="Decay of the averages of G Gᵀ and Gᵀ G. Null means β₂."
    )
    precondition_frequency: int = Field(
        10, ge=1, le=2**53, description="Updates between one refresh of the bases and the next."
    )
    max_precondition_dim: int = Field(
        10_000, ge=1, le=2**53, description="A longer axis, such as a vocabulary, gets no basis."
    )
    merge_dims: bool = Field(
        False, description="Join neighbouring axes while they fit in max_precondition_dim."
    )
    precondition_1d: bool = Field(False, description="Give vectors a basis too.")
    correct_bias: bool = Field(True, description="Apply Adam's bias correction.")
    normalize_gradient: bool = Field(False, description="Scale each direction to an rms of 1.")

    reads_params = False
    working_copies = 7  # NumPy runs LAPACK in float64, on copies of its own.

    def state_shapes(self, shape: Shape) -> dict[str, Shape]:
        moments = {"exp_avg": shape, "exp_avg_sq": shape}
        size = sum(length**2 for length in self._rotated_axes(shape).values())
        return moments | {"GG": (size,), "Q": (size,)} if size else moments

    def delta(self, g: Array, w: Array, state: dict[str, Array], at: StepInfo) -> Array:
        factors, merged = self._factors(w.shape, state), self._merged(w.shape)
        g, m, v = (x.reshape(merged) for x in (g, state["exp_avg"], state["exp_avg_sq"]))
        # A gradient never meets a basis that was fitted to it, in which it would look diagonal.
        moves = at.step - 1
        direction = self._direction(g, m, v, factors) if moves else np.zeros_like(g)
        beta = self.betas[1] if self.shampoo_beta is None else self.shampoo_beta
        for axis, gram, basis in factors:
            rows = np.moveaxis(g, axis, 0).reshape(len(gram), -1)
            gram += (1 - beta) * (rows @ rows.T - gram)
            if moves % self.precondition_frequency or not np.isfinite(gram).all():
                continue
            if moves:
                v[...] = v.take(_refresh(basis, gram), axis)
            else:
                basis[...] = np.linalg.eigh(gram).eigenvectors[:, ::-1]
        first, second = corrections(self.betas, moves) if moves and self.correct_bias else (1, 1)
        return -at.lr * second / first * direction.reshape(w.shape)

    def _direction(self, g: Array, m: Array, v: Array, factors: list[_Factor]) -> Array:
        """Updates the moments in place, and returns Adam's direction in the tensor's own basis."""
        beta1, beta2 = self.betas
        m += (1 - beta1) * (g - m)
        v += (1 - beta2) * (np.square(_rotated(g, factors)) - v)
        direction = _ratio(_rotated(m, factors), np.sqrt(v) + self.eps)
        direction = _rotated(direction, factors, back=True)
        if self.normalize_gradient:
            return _ratio(direction, np.sqrt(np.mean(np.square(direction))) + self.eps)
        return direction

    def _merged(self, shape: Shape) -> Shape:
        """The shape in which a tensor is preconditioned."""
        if not self.merge_dims:
            return shape
        lengths = [1]
        for length in shape:
            if lengths[-1] * length > self.max_precondition_dim:
                lengths.append(1)
            lengths[-1] *= length
        return tuple(lengths)

    def _rotated_axes(self, shape: Shape) -> dict[int, int]:
        """The length of each axis of the merged shape that has a basis."""
        if not math.prod(shape) or (len(shape) < 2 and not self.precondition_1d):
            return {}
        lengths = enumerate(self._merged(shape))
        return {axis: n for axis, n in lengths if 1 < n <= self.max_precondition_dim}

    def _factors(self, shape: Shape, state: dict[str, Array]) -> list[_Factor]:
        factors, start = [], 0
        for axis, n in self._rotated_axes(shape).items():
            gram, basis = (state[name][start : start + n * n].reshape(n, n) for name in ("GG", "Q"))
            factors.append(_Factor(axis, gram, basis))
            start += n * n
        return factors


def _rotated(x: Array, factors: list[_Factor], *, back: bool = False) -> Array:
    for axis, _, basis in factors:
        x = np.moveaxis(np.tensordot(x, basis.T if back else basis, (axis, 0)), -1, axis)
    return x


def _refresh(basis: Array, gram: Array) -> Array:
    """One round of power iteration, in place. Returns the old place of each new column."""
    product = gram @ basis
    order = np.argsort(-(basis * product).sum(axis=0), kind="stable")
    basis[...] = np.linalg.qr(product[:, order]).Q
    return order


def _ratio(numerator: Array, denominator: Array) -> Array:
    return np.where(denominator == 0, 0, numerator / denominator)

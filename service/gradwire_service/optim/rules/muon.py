from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field

from gradwire.protocol.layout import Array, Shape
from gradwire_service.optim.fields import Beta, Decoupled, MomentumFactor, WeightDecay
from gradwire_service.optim.kernels.abi import ITERATION, MATRIX_JOB, Iteration
from gradwire_service.optim.kernels.maths import lerp
from gradwire_service.optim.matrix_rule import Drafts, MatrixRule
from gradwire_service.optim.orthogonalise import KERNEL, orthogonalise
from gradwire_service.optim.rule import Floats, Rule, Slot, StepInfo
from gradwire_service.optim.rules.adam import AdamW


class Muon(MatrixRule):
    """Momentum with its singular values brought near 1. Tensors that are not matrices get AdamW.

        m = momentum m + (1 - momentum) g
        X = momentum m + (1 - momentum) g, or m without `nesterov`, over its norm
        X = a X + (b XXᵀ + c (XXᵀ)²) X, ns_steps times
        delta = -lr √max(1, rows / columns) X

    Jordan et al. 2024, "Muon: an optimizer for hidden layers in neural networks".
    """

    name: Literal["muon"] = "muon"
    weight_decay: WeightDecay = 0.1
    decoupled_weight_decay: Decoupled = True
    momentum: MomentumFactor = 0.95
    nesterov: bool = Field(True, description="Look ahead along the momentum.")
    ns_coefficients: tuple[float, float, float] = Field(
        (3.4445, -4.775, 2.0315), description="a, b and c of the Newton-Schulz iteration."
    )
    ns_steps: int = Field(5, ge=0, lt=100, description="Rounds of that iteration.")
    eps: float = Field(1e-7, ge=0, description="The least norm that X is divided by.")
    adjust_lr_fn: Literal["original", "match_rms_adamw"] | None = Field(
        None, description="match_rms_adamw scales the rate by 0.2 √max(rows, columns) instead."
    )
    adamw_lr_ratio: float = Field(1.0, ge=0, description="AdamW's rate, as a multiple of lr.")
    adamw_betas: tuple[Beta, Beta] = Field((0.9, 0.999), description="AdamW's betas.")
    adamw_eps: float = Field(1e-8, ge=0, description="AdamW's eps.")

    slots: ClassVar = (Slot("momentum_buffer"),)
    passes = (KERNEL,)
    solves_each_alone = True

    def parts(self) -> Sequence[tuple[Rule, float]]:
        shared = {option: getattr(self, option) for option in Rule.model_fields if option != "name"}
        adamw = AdamW(betas=self.adamw_betas, eps=self.adamw_eps, **shared)
        return [(self, 1.0), (adamw, self.adamw_lr_ratio)]

    def part_for(self, shape: Shape) -> int:
        return 0 if len(shape) == 2 else 1

    def coefficients(self, at: StepInfo) -> Floats:
        return 1 - self.momentum, self.nesterov

    @staticmethod
    def update(coefficients: Floats, g: float, w: float, state: Floats) -> tuple[float, Floats]:
        gain, nesterov = coefficients
        m = lerp(state[0], g, gain)
        return lerp(m, g, gain) if nesterov else m, (m,)

    @classmethod
    def solve(cls, drafts: Drafts, extras: Mapping[str, Array]) -> None:
        _, parts, starts, rows, columns = drafts.table
        iterations = np.zeros(len(drafts.rules), ITERATION)
        matches_adamw = np.zeros(len(drafts.rules), bool)
        for part, rule in enumerate(drafts.rules):
            if isinstance(rule, Muon):
                iterations[part] = Iteration(*rule.ns_coefficients, rule.eps, rule.ns_steps)
                matches_adamw[part] = rule.adjust_lr_fn == "match_rms_adamw"
        longer = np.maximum(rows, columns)
        multiples = np.where(matches_adamw[parts], 0.2 * np.sqrt(longer), np.sqrt(longer / columns))
        jobs = np.empty(len(parts), MATRIX_JOB)
        jobs["start"], jobs["rows"], jobs["columns"] = starts, rows, columns
        jobs["scale"], jobs["iteration"] = -drafts.rates[parts] * multiples, iterations[parts]
        orthogonalise(drafts.packed, jobs)

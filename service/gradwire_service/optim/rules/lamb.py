import math
from typing import ClassVar, Literal

from gradwire_service.optim.fields import Betas, Decoupled, Eps
from gradwire_service.optim.kernels.maths import like, ratio
from gradwire_service.optim.kernels.sums import rms
from gradwire_service.optim.matrix_rule import CompiledMatrixRule, FlatDraft
from gradwire_service.optim.rule import Floats, Slot, StepInfo
from gradwire_service.optim.rules.adam import corrections, decays, moments


class Lamb(CompiledMatrixRule):
    """AdamW with each tensor's step in proportion to its norm, for large batches.

        u = m̂ / (√v̂ + eps) + weight_decay w
        delta = -lr u ‖w‖ / ‖u‖, or -lr u if either norm is 0

    You et al. 2020, "Large batch optimization for deep learning: training BERT in 76 minutes".
    """

    name: Literal["lamb"] = "lamb"
    decoupled_weight_decay: Decoupled = True
    betas: Betas = (0.9, 0.999)
    eps: Eps = 1e-6

    decays_itself = True
    needs_params: ClassVar = True
    family = "adam"
    slots: ClassVar = Slot("exp_avg"), Slot("exp_avg_sq")

    def coefficients(self, at: StepInfo) -> Floats:
        first, second = corrections(self.betas, at.step)
        decay = self.weight_decay if self.decoupled_weight_decay else 0.0
        return *decays(self.betas), second / first, self.eps * second, decay

    @staticmethod
    def update(coefficients: Floats, g: float, w: float, state: Floats) -> tuple[float, Floats]:
        correction, eps, decay = coefficients[3:]
        m, v = moments(coefficients, g, state)
        return correction * ratio(m, math.sqrt(v) + eps) + decay * w, (m, v)

    def refine_flat(self, draft: FlatDraft) -> None:
        u = draft.values
        of_params, of_u = rms(draft.params, draft.size), rms(u, draft.size)
        scale = like(-draft.lr * (of_params / of_u if of_params != 0 and of_u != 0 else 1.0), u[0])
        for i in range(draft.size):
            u[i] *= scale

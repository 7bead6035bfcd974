from typing import Literal

from pydantic import Field, field_validator

from gradwire_service.optim.fields import Rate
from gradwire_service.optim.matrix_rule import MatrixRule
from gradwire_service.optim.solver import Solver
from gradwire_service.optim.solvers.quasi_newton import QuasiNewton


class Lbfgs(MatrixRule):
    """A quasi-Newton solver with a Wolfe line search. Each step carries its `loss`.

        next point = accepted point - t B⁻¹ g

    B models the curvature, from the latest changes in the gradient, and the line search finds t.
    The loss must be the same function at every step. One that is not finite means "too far".

    Nocedal and Wright 2006, "Numerical optimization", chapters 3, 6 and 7.
    """

    name: Literal["lbfgs"] = "lbfgs"
    lr: Rate = Field(1.0, description="Always 1: the line search finds each step's length.")
    history_size: int | None = Field(
        None, ge=1, le=1000, description="The steps to remember. By default, all that are cheap."
    )

    needs_solver = True

    @field_validator("lr")
    @classmethod
    def _have_no_rate(cls, lr: float) -> float:
        if lr != 1:
            raise ValueError("lbfgs finds each step's length itself; leave lr out")
        return lr

    def solver(self) -> Solver:
        return QuasiNewton(self.history_size)

"""Why a run ends, in the words that its caller reads."""

from gradwire_service.optim.solver import Ending

AT_PRECISION = Ending.convergence("what is left to gain is too small for the loss to show.")
NOISY_LOSS = Ending.surrender(
    "the loss is noisy: it jumps between points that are almost the same. Make it the same "
    "function at every step, with a fixed seed and batch, or use an optimizer such as adam."
)
WRONG_GRADIENT = Ending.surrender(
    "the gradient looks wrong: the loss does not change as the gradient says it should. Check it "
    "against finite differences. A noisy loss or a kink can look the same."
)
NOISY_GRADIENT = Ending.surrender(
    "the gradient is noisy: it was not the same when a point was evaluated again. Use a fixed seed "
    "and batch, or an optimizer such as adam."
)
COARSE_LOSS = Ending.surrender(
    "the loss stays the same where the gradient says it should change. Either it is rounded, which "
    "acts as noise, so send all its digits; or the gradient is wrong."
)
NOT_FINITE = Ending.surrender(
    "the loss or gradient is not finite just beyond the best point. Set bounds that keep the "
    "parameters where both are defined."
)
SETTLED_HIGHER = Ending.surrender(
    "the run has settled at a higher loss than its best. The rate may have been too large, the "
    "loss noisy or the gradient wrong."
)
UNBOUNDED = Ending.surrender("the loss seems to fall without end. Check its sign, or set bounds.")


def within_gtol(gtol: float) -> Ending:
    return Ending.convergence(f"the gradient is within gtol={gtol:g}.")


def within_ftol(ftol: float) -> Ending:
    return Ending.convergence(f"the loss changes by less than ftol={ftol:g}.")


def out_of_steps(max_steps: int) -> Ending:
    return Ending.surrender(f"the run has taken max_steps={max_steps}.")

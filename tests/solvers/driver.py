"""Runs a solver as a session does, with no service."""

from typing import NamedTuple

import numpy as np

from gradwire_service.optim.box import Box
from gradwire_service.optim.solver import Ending, Evaluation, Tolerances


class Run(NamedTuple):
    points: list
    losses: list
    """Infinity where the evaluation was not finite."""
    ending: Ending | None

    @property
    def best(self):
        return self.points[int(np.argmin(self.losses))]


@np.errstate(all="ignore")
def run(solver, fun, start, box=None, *, gtol=None, ftol=None, max_steps=500, dtype=np.float64):
    """`fun` gives the loss, the gradient and perhaps the Hessian."""
    point = np.array(start, dtype)
    box = Box(*(np.array(side, dtype) for side in box)) if box else Box.endless(len(point), dtype)
    memory, points, losses = {}, [], []
    while len(points) < max_steps:
        loss, gradient, *hessian = fun(point.copy())
        gradient = np.array(gradient, dtype)
        found = Evaluation(point, None, None)
        if all(np.isfinite(each).all() for each in (loss, gradient, *hessian)):
            found = Evaluation(point, float(loss), gradient, *hessian, is_start=not points)
        points.append(point)
        losses.append(np.inf if found.loss is None else found.loss)
        memory, to = solver.advance(memory, found, box, Tolerances(gtol, ftol))
        assert solver.fits(memory, len(point))
        for array in memory.values():
            array.flags.writeable = False
        if isinstance(to, Ending):
            return Run(points, losses, to)
        point = point + box.deltas_to(to, point)
    return Run(points, losses, None)

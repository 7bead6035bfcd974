"""The loop of a caller that minimizes a function of one tensor, `x`."""

from typing import NamedTuple

import numpy as np

from tests.service.calls import JSON, follow


class Run(NamedTuple):
    points: list
    losses: list
    replies: list
    x: np.ndarray
    """Where the last reply left the caller."""

    @property
    def last(self):
        return self.replies[-1]

    @property
    def best(self):
        return self.points[int(np.nanargmin(self.losses))]


@np.errstate(all="ignore")
def descend(session, fun, encoding=JSON, most=400, x=None):
    """Until `done`, or for `most` steps. `fun` gives the loss, gradient and perhaps the Hessian."""
    x, run = session.params()["x"] if x is None else x, Run([], [], [], None)
    while len(run.points) < most and not (run.replies and run.last["done"]):
        loss, gradient, *hessian = fun(x.copy())
        fields = {} if loss is None else {"loss": float(loss)}
        fields |= {"hessian": hessian[0].tolist()} if hessian else {}
        reply = session.step({"x": gradient}, encoding, **fields)
        run.points.append(x)
        run.losses.append(loss)
        run.replies.append(reply)
        x = follow({"x": x}, reply)["x"]
    return run._replace(x=x)

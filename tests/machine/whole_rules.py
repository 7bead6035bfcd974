"""The model's Prodigy and SOAP, whose state is more than two moments for each value."""

import numpy as np


class Prodigy:
    """For all the values that use it. `start` is their p0, and NaN for the others."""

    def __init__(self, size):
        self.start, self.s, self.m, self.v = np.full(size, np.nan), *np.zeros((3, size))
        self.d = self.numerator = None

    def take_over(self, uses, params):
        """Values that leave lose their state, and those that join start where they are."""
        self.start = np.where(uses, np.where(np.isnan(self.start), params, self.start), np.nan)
        self.s, self.m, self.v = (np.where(uses, each, 0) for each in (self.s, self.m, self.v))
        if not uses.any():
            self.d = self.numerator = None

    def move(self, old, new):
        self.start = np.where((old != new) & ~np.isnan(self.start), new, self.start)

    def deltas(self, rule, rates, g, w):
        """`rates` is 0 for the values that take no part."""
        (first, second), d0, at = rule["betas"], rule["d0"], rates > 0
        d, decay = self.d or d0, np.sqrt(second)
        gains = rates[at] * d * d / d0
        if not (s_norm := np.abs(s := decay * self.s[at] + gains * g[at]).sum()):
            return np.zeros(len(g))
        self.numerator = decay * (self.numerator or 0) + (gains * g[at]) @ (self.start - w)[at]
        self.s[at], self.d = s, max(d, self.numerator / s_norm)
        self.m[at] = first * self.m[at] + (1 - first) * d * g[at]
        self.v[at] = second * self.v[at] + (1 - second) * (d * g[at]) ** 2
        return -rates * d * self.m / (np.sqrt(self.v) + self.d * rule["eps"])


def soap_direction(rule, t, state, g):
    """For a vector, or a matrix of which only the columns are short enough to have a basis."""
    first, second = rule["betas"]
    g, basis = (g, state.get("basis")) if g.ndim == 2 else (g[:, None], np.eye(1))
    direction = np.zeros_like(g)
    if t > 1:
        state["m"] = first * state.get("m", 0) + (1 - first) * g
        state["v"] = second * state.get("v", 0) + (1 - second) * (g @ basis) ** 2
        direction = (state["m"] @ basis / (np.sqrt(state["v"]) + rule["eps"])) @ basis.T
        direction *= np.sqrt(1 - second ** (t - 1)) / (1 - first ** (t - 1))
    gram = state["gram"] = second * state.get("gram", 0) + (1 - second) * g.T @ g
    if t == 1:
        state["basis"] = np.linalg.eigh(gram).eigenvectors[:, ::-1]
    elif (t - 1) % rule["precondition_frequency"] == 0:
        order = np.argsort(-np.diag(basis.T @ gram @ basis), kind="stable")
        state["v"], state["basis"] = state["v"][:, order], np.linalg.qr(gram @ basis[:, order]).Q
    return direction.ravel()

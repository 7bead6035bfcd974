"""The outer optimizers in plain NumPy, as their papers state them."""

import numpy as np

METHODS = ["fedavg", "diloco", "fedadam", "fedyogi", "fedadagrad"]


def is_statistic(name):
    return name.endswith(("_var", "_mean"))


class Outer:
    """`x` is the shared model. A tensor whose name ends in `_var` or `_mean` is only averaged.

    With a `period`, `diloco` is delayed Nesterov.
    """

    def __init__(self, method, x, lr=0.01, betas=None, eps=1e-3, period=None):
        self.method, self.x, self.rounds = method, dict(x), 0
        self.lr, self.tau = lr, eps
        self.betas = betas or ((0, 0) if method == "fedadagrad" else (0.9, 0.99))
        self.m, self.v = dict.fromkeys(x, 0.0), dict.fromkeys(x, eps**2)
        self.period, self.waiting = period, {name: [] for name in x}

    def as_sent(self, changes, share):
        """An async worker sends only a share of its change to a statistic."""
        return {name: c * share if is_statistic(name) else c for name, c in changes.items()}

    def step(self, changes):
        """Each change is where local training ended, less where it began."""
        self.rounds += 1
        for name, change in changes.items():
            self.x[name] = self.x[name] + self._move(name, np.asarray(change, np.float64))

    def _move(self, name, change):
        if self.method == "fedavg" or is_statistic(name):
            return change
        if self.period:
            self.waiting[name].append(change)
            if len(self.waiting[name]) < self.period:
                return 0.7 * change / self.period
            self.m[name] = 0.9 * self.m[name] + np.mean(self.waiting[name], axis=0)
            self.waiting[name] = []
            return 0.7 * (0.9 * self.m[name] + change / self.period)
        if self.method == "diloco":
            self.m[name] = 0.9 * self.m[name] + change
            return 0.7 * (0.9 * self.m[name] + change)
        (beta1, beta2), v = self.betas, self.v[name]
        self.m[name] = beta1 * self.m[name] + (1 - beta1) * change
        self.v[name] = {
            "fedadagrad": v + change**2,
            "fedyogi": v - (1 - beta2) * change**2 * np.sign(v - change**2),
            "fedadam": beta2 * v + (1 - beta2) * change**2,
        }[self.method]
        return self.lr * self.m[name] / (np.sqrt(self.v[name]) + self.tau)

"""The outer optimizers in plain NumPy, as their papers state them."""

import numpy as np

METHODS = ["fedavg", "diloco", "fedadam", "fedyogi", "fedadagrad"]


class Outer:
    """`x` is the shared model. A tensor whose name ends in `_var` or `_mean` is only averaged."""

    def __init__(self, method, x, lr=0.01, betas=None, eps=1e-3):
        self.method, self.x, self.rounds = method, dict(x), 0
        self.lr, self.tau = lr, eps
        self.betas = betas or ((0, 0) if method == "fedadagrad" else (0.9, 0.99))
        self.m, self.v = dict.fromkeys(x, 0.0), dict.fromkeys(x, eps**2)

    def step(self, changes):
        """Each change is where local training ended, less where it began."""
        self.rounds += 1
        for name, change in changes.items():
            self.x[name] = self.x[name] + self._move(name, np.asarray(change, np.float64))

    def _move(self, name, change):
        if self.method == "fedavg" or name.endswith(("_var", "_mean")):
            return change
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

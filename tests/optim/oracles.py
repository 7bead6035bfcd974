"""Other people's optimizers, and the textbook's equations, each on one tensor.

An oracle has `w`, `step(g)` and `state()`. Where it lacks one of the options that all our rules
take, `Oracle` supplies it from its definition.
"""

import inspect

import numpy as np

NOT_IN_TORCH = ("eps_inside_sqrt", "dampen_first_step", "eps_before_correction")


class Oracle:
    native = ()

    def __init__(self, rule, w):
        self.rule, self.w = rule, w

    def step(self, g):
        rule, before = self.rule, self.w.copy()
        decay = 0 if "weight_decay" in self.native else rule.weight_decay
        if rule.maximize and "maximize" not in self.native:
            g = -g
        if not rule.decoupled_weight_decay:
            g = g + decay * before * (-1 if rule.maximize and "maximize" in self.native else 1)
        self.update(np.asarray(g))
        if rule.decoupled_weight_decay:
            self.w -= rule.lr * decay * before

    def state(self):
        return {}

    def eval_point(self):
        return self.w


class Torch(Oracle):
    def __init__(self, rule, w, kind):
        import torch

        super().__init__(rule, w)
        accepted = inspect.signature(kind).parameters
        options = {key: value for key, value in rule.model_dump().items() if key in accepted}
        usual = type(rule)().decoupled_weight_decay
        if rule.decoupled_weight_decay != usual and "decoupled_weight_decay" not in accepted:
            options.update({"weight_decay": 0} if "weight_decay" in options else {})
        self.native = [key for key in ("weight_decay", "maximize") if options.get(key)]
        self.param = torch.from_numpy(w)
        self.optimizer = kind([self.param], **options)
        if hasattr(self.optimizer, "train"):
            self.optimizer.train()

    def update(self, g):
        self.param.grad = self.param.new_tensor(g)
        self.optimizer.step()

    def state(self):
        return {slot: np.array(value.tolist()) for slot, value in self._state().items()}

    def eval_point(self):
        if hasattr(self.optimizer, "eval"):
            self.optimizer.eval()
        return self._state()["ax"].numpy() if "ax" in self._state() else self.w

    def _state(self):
        return self.optimizer.state[self.param]


class Soap(Oracle):
    """Its own decay skips the first step and acts on the moved parameters, so it is left off."""

    def __init__(self, rule, w):
        import torch
        from pytorch_optimizer import SOAP

        super().__init__(rule, w)
        options = rule.model_dump(exclude={"name", "decoupled_weight_decay", "maximize"})
        self.param = torch.from_numpy(w)
        self.optimizer = SOAP([self.param], **options | {"weight_decay": 0})

    def update(self, g):
        self.param.grad = self.param.new_tensor(g)
        self.optimizer.step()


class Optax(Oracle):
    def __init__(self, rule, w):
        import jax
        import optax

        super().__init__(rule, w)
        self.native = ["weight_decay"] * (rule.decoupled_weight_decay and rule.name != "yogi")
        decay = rule.weight_decay if self.native else 0
        if rule.name == "lion":
            chain = optax.lion(rule.lr, *rule.betas, weight_decay=decay)
        elif rule.name == "lamb":
            chain = optax.lamb(rule.lr, *rule.betas, rule.eps, weight_decay=decay)
        else:
            start = rule.initial_accumulator_value
            scale = optax.scale_by_yogi(*rule.betas, rule.eps, initial_accumulator_value=start)
            chain = optax.chain(scale, optax.scale(-rule.lr))
        self._x64 = lambda: jax.enable_x64(True)
        with self._x64():
            self._update, self._state = jax.jit(chain.update), chain.init(w)

    def update(self, g):
        with self._x64():
            delta, self._state = self._update(g, self._state, self.w.copy())
            self.w += np.asarray(delta)


class Textbook(Oracle):
    memory = squares = count = 0

    def update(self, g):
        rule = self.rule
        if rule.name == "sgd":
            self.memory = rule.momentum * self.memory + (1 - rule.dampening) * g
            self.w -= rule.lr * self.memory
        elif rule.name == "momentum":
            self.memory = rule.momentum * self.memory - rule.lr * g
            self.w += self.memory
        elif rule.name == "nesterov":
            theta = self.eval_point()
            self.memory = rule.momentum * self.memory - rule.lr * g
            self.w[...] = (theta + self.memory) + rule.momentum * self.memory
        elif rule.name in ("adam", "adamw"):  # The reordering in section 2 of Kingma and Ba.
            (beta1, beta2), self.count = rule.betas, self.count + 1
            self.memory = beta1 * self.memory + (1 - beta1) * g
            self.squares = beta2 * self.squares + (1 - beta2) * g**2
            rate = rule.lr * (1 - beta2**self.count) ** 0.5 / (1 - beta1**self.count)
            self.w -= rate * self.memory / (np.sqrt(self.squares) + rule.eps)
        else:
            keep, gain = (1, 1) if rule.name == "adagrad" else (rule.alpha, 1 - rule.alpha)
            self.memory = keep * self.memory + gain * g**2
            self.w -= rule.lr * g / np.sqrt(self.memory + rule.eps)

    def eval_point(self):
        return self.w - self.rule.momentum * self.memory if self.rule.name == "nesterov" else self.w


class Federated(Oracle):
    """Algorithm 2 of Reddi et al., in its own letters: the clients' mean change is minus g."""

    def __init__(self, rule, w):
        super().__init__(rule, w)
        self.m, self.v = 0, rule.eps**2

    def update(self, g):
        (beta1, beta2), tau, change = self.rule.betas, self.rule.eps, -g
        self.m = beta1 * self.m + (1 - beta1) * change
        if self.rule.name == "fedadagrad":
            self.v = self.v + change**2
        elif self.rule.name == "fedyogi":
            self.v = self.v - (1 - beta2) * change**2 * np.sign(self.v - change**2)
        else:
            self.v = beta2 * self.v + (1 - beta2) * change**2
        self.w += self.rule.lr * self.m / (np.sqrt(self.v) + tau)

    def state(self):
        return {"exp_avg": -self.m, "exp_avg_sq": self.v}


class Delayed(Oracle):
    """Algorithm 3 of Liu et al., which buffers the sum of the gradients and counts from 0."""

    m = total = t = 0

    def update(self, g):
        beta, n, c = self.rule.momentum, self.rule.period, self.rule.momentum_share
        self.total = self.total + g
        if (self.t + 1) % n == 0:
            self.m, self.total = beta * self.m + self.total / n, 0 * g
            self.w -= self.rule.lr * ((1 - c * n + c) * beta * self.m + g / n)
        else:
            self.w -= self.rule.lr * (c * beta * self.m + g / n)
        self.t += 1

    def state(self):
        return {"momentum_buffer": self.m, "gradient_buffer": self.total / self.rule.period}


def torch_class(name):
    import torch
    from schedulefree import AdamWScheduleFree

    classes = {key.lower(): getattr(torch.optim, key) for key in torch.optim.__all__}
    return {**classes, "schedule_free_adamw": AdamWScheduleFree}.get(name)


def oracle_for(rule, w):
    if rule.name == "muon" and w.ndim != 2:
        from gradwire_service.optim import RULES

        shared = rule.model_dump(include={"weight_decay", "decoupled_weight_decay", "maximize"})
        lr = rule.lr * rule.adamw_lr_ratio
        rule = RULES["adamw"](lr=lr, betas=rule.adamw_betas, eps=rule.adamw_eps, **shared)
    if rule.name in ("lion", "lamb", "yogi"):
        return Optax(rule, w)
    if rule.name == "delayed_nesterov":
        return Delayed(rule, w)
    if rule.name.startswith("fed"):
        return Federated(rule, w)
    if any(getattr(rule, flag, False) for flag in NOT_IN_TORCH) or rule.name in (
        "momentum",
        "nesterov",
    ):
        return Textbook(rule, w)
    return Torch(rule, w, torch_class(rule.name))

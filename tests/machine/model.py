"""What a session should do, in plain NumPy and float64.

It borrows only the schedules and the reading of `wire`, which have tests of their own.
"""

import itertools
from collections import Counter
from copy import deepcopy
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch

import numpy as np
from scipy.optimize import lsq_linear

from gradwire.protocol.wire import Wire
from gradwire_service.optim import SCHEDULES, Progress
from gradwire_service.optim.search import Search, Trial
from tests.machine.whole_rules import Prodigy, soap_direction

SHAPES = {"table": (4, 2), "bias": (3,), "buffer": (2,)}
PLACES = {"table": slice(0, 8), "bias": slice(8, 11), "buffer": slice(11, 13)}
SIZE = 13
NOISE = np.cos(np.arange(SIZE))
"""Stands in for every draw, so that the model can add the same."""
_RELEASES = itertools.count()


@dataclass
class Gradient:
    values: np.ndarray
    covers: np.ndarray
    """Which values it has. The others are 0."""
    has_rows: bool
    hessian: np.ndarray | None
    weight: float
    loss: float
    lr: tuple[float, list] | None
    """The step's own rate, and the groups that the session had when it came."""
    is_coded: bool
    scale: float = 1.0
    worker: str | None = None


@dataclass
class Point:
    """The parameters, and for each tensor its rule's name, step count, moments and other state."""

    params: np.ndarray
    moments: dict = field(default_factory=dict)
    prodigy: Prodigy = field(default_factory=lambda: Prodigy(SIZE))

    def move(self, params):
        """Not by a rule's update."""
        self.prodigy.move(self.params, params)
        self.params = params


class Model:
    def __init__(self, settings, params):
        self.settings, self.point = settings, Point(params.astype(float))
        self.step = self.updates = self.replaced_at = self.history_lag = 0
        self.progress, self.start = Progress(), None
        self.error = np.zeros(SIZE)
        """What rounding has taken from the deltas so far."""
        self.window, self.round, self.update_steps = [], {}, []
        self.losses, self.metrics = {}, {}
        """The loss of each update that a rule made, by step; and each metric's values, by name."""
        self.releases = {}
        """The cost of each noised update that bears on this session, by a number of its own."""
        self.point.prodigy.take_over(self.marks("prodigy"), self.params)

    @property
    def params(self):
        return self.point.params

    @property
    def schedule(self):
        options = self.settings["schedule"]
        return SCHEDULES[options["name"]](**options)

    @property
    def is_searching(self):
        return isinstance(self.schedule, Search) and not self.progress.settled

    @property
    def needs_hessian(self):
        return any(self.rule_of(tensor)["name"] == "newton" for tensor in SHAPES)

    @property
    def needs_whole_tensors(self):
        return self.rule_of("table")["name"] in ("newton", "heavy_in_numpy", "prodigy", "soap")

    def marks(self, rule):
        """The values that follow this rule."""
        marks = [np.full(shape, self.rule_of(t)["name"] == rule) for t, shape in SHAPES.items()]
        return np.concatenate(marks, axis=None)

    def admit(self, gradient):
        """What `clip.each` and `privacy` make of a gradient as it joins the window."""
        values, trained = gradient.values, ~self.marks("average")
        bound = (self.settings["clip"] or {}).get("each") or np.inf
        if (norm := np.linalg.norm(values[trained])) > bound:
            gradient = replace(gradient, values=np.where(trained, values * bound / norm, values))
        if self.settings["privacy"]:
            whole = {"covers": np.ones(SIZE, bool), "has_rows": False}
            return replace(gradient, weight=float(gradient.weight > 0), **whole)
        return gradient

    def rule_of(self, tensor):
        for group in self.settings["groups"]:
            if tensor in group["match"]:
                if "average" in group:
                    return {"name": "average", "lr": 0}
                return group if "name" in group else self.settings["optimizer"] | group
        return self.settings["optimizer"]

    def change(self, changes):
        old = self.schedule
        self.settings = self.settings | changes
        self.progress = self.schedule.carried_over(old, self.progress, "optimizer" in changes)
        for point in [self.point, self.start[0]] if self.start else [self.point]:
            kept = point.moments.items()
            point.moments = {t: own for t, own in kept if own[0] == self.rule_of(t)["name"]}
            point.prodigy.take_over(self.marks("prodigy"), point.params)

    def measure(self, value, name):
        self.metrics.setdefault(name, []).append(value)
        if name == self.settings["schedule"].get("metric"):
            lr = self.settings["optimizer"]["lr"]
            self.progress = self.schedule.after_metric(self.progress, value, lr)

    def replace_params(self, params):
        self.point.move(params.astype(float))
        self.start, self.error = None, np.zeros(SIZE)
        self.start_over(self.step + bool(self.step or self.settings["workers"]))

    def start_over(self, step):
        if self.settings["workers"] and self.settings["workers"]["mode"] == "population":
            self.history_lag += step - self.step
        self.step = self.replaced_at = step
        self.round = {}

    def forget_private_window(self):
        self.window = [] if self.settings["privacy"] else self.window

    def staleness(self, step):
        return sum(each > step for each in self.update_steps)

    def end_window(self):
        self.step, self.window = self.step + 1, []
        if not self.is_searching:
            self.start = None
        elif self.start is None:
            self.start = deepcopy(self.point), self.updates

    def take(self, gradients, send):
        """Put one round into the window, and say what came of it.

        `send(exact)` gives the deltas that a lossy wire makes of the exact ones.
        """
        self.window.append([self.admit(g) for g in gradients])
        every = [g for each in self.window for g in each]
        is_bad = not is_finite(every)
        if len(self.window) < self.settings["accumulate"] and not is_bad:
            self.step += 1
            return "gathered"
        self.end_window()
        weight = sum(g.weight for g in every)
        if not weight and not is_bad:
            return "dropped"
        is_unfit = self.needs_hessian and any(g.hessian is None for g in every)
        is_unfit |= self.needs_whole_tensors and _has_rows(every)
        is_bad |= self._lacks_gradients(every)
        if privacy := self.settings["privacy"]:
            most = max(
                Counter(g.worker for g in every if g.weight and g.worker).values(), default=1
            )
            self.releases[next(_RELEASES)] = (most / privacy["noise_multiplier"]) ** 2
        own = self._own_rate(gradients)
        is_unfit |= own is not None and len(own[1]) != len(self.settings["groups"])
        loss = None if is_bad else sum(g.weight * g.loss for g in every) / weight
        schedule, lr = self.schedule, self.settings["optimizer"]["lr"]
        factor = schedule.factor(lr, self.updates, self.progress)
        if self.is_searching:
            trial = Trial(loss, None if is_bad else np.ones(1))
            progress, restart = schedule.judge(self.progress, trial)
            if is_unfit and not restart:  # A probe's last step makes no update, so it need not fit.
                progress, restart = schedule.judge(self.progress, Trial(None, None))
            self.progress = progress
            if restart:
                self.point, self.updates = deepcopy(self.start)
                self.replaced_at, self.error = self.step, np.zeros(SIZE)
                return "restarted"
        elif is_bad or is_unfit:
            return "dropped"
        self.progress = schedule.after_update(self.progress, loss, lr)
        deltas, covers = self._deltas(every, factor, own and own[0])
        mode = self.settings["workers"] and self.settings["workers"]["mode"]
        up, down = Wire.read(self.settings["wire"])
        is_lossy = down and (not up or any(g.is_coded for g in gradients))
        if mode in (None, "sync", "population") and is_lossy and not _has_rows(every):
            exact = np.where(covers, deltas + self.error, 0)
            deltas = send(exact)
            self.error = np.where(covers, exact - deltas, self.error)
        self.point.params = np.clip(self.params + deltas, *sides_of(self.settings))
        self.point.prodigy.start = self.point.prodigy.start.clip(*sides_of(self.settings))
        self.updates += 1
        self.losses[self.step - self.history_lag] = np.nan if privacy else loss
        self.update_steps += [self.step] * (mode in ("async", "ssp"))
        return "updated"

    def _own_rate(self, gradients):
        """With the groups that it was kept for, which must not have changed since."""
        given = [g.lr for g in gradients if g.lr]
        if isinstance(self.settings["reduce"], dict) or (self.settings["clip"] or {}).get("each"):
            given = [own for own in given if 2 * given.count(own) > len(gradients)]
        return given[0] if given else None

    def _lacks_gradients(self, every):
        reduce = self.settings["reduce"]
        is_krum = isinstance(reduce, dict) and reduce["name"] == "krum"
        return is_krum and sum(g.weight > 0 for g in every) < 3

    def _deltas(self, every, factor, own_lr):
        g, hessian = self._combined(every)
        covers = np.any([each.covers for each in every], axis=0)
        rules = {tensor: self.rule_of(tensor) for tensor in SHAPES}
        if (clip := self.settings["clip"]) and clip["norm"]:
            trained = ~self.marks("average")
            clipped = g.clip(-clip["value"], clip["value"])
            norm = np.linalg.norm(clipped[trained]) + 1e-6
            g = np.where(trained, clipped * min(1, clip["norm"] / norm), g)
        deltas, solved = np.zeros(SIZE), np.zeros(SIZE, bool)
        prodigy_rates = np.zeros(SIZE)
        for tensor, rule in rules.items():
            if not covers[place := PLACES[tensor]].any():
                continue
            lr = own_lr if own_lr and self._takes_own_rate(tensor) else rule["lr"] * factor
            at = np.arange(SIZE)[place][covers[place]]
            if rule["name"] == "newton":
                deltas[at], solved[at] = -lr, True
            elif rule["name"] == "prodigy":
                prodigy_rates[at] = lr
            else:
                is_sparse = tensor == "table" and _has_rows(every)
                deltas[at] = self._update(tensor, rule, lr, at, g[at], is_sparse)
        if prodigy_rates.any():
            rule = self.settings["optimizer"]
            deltas += self.point.prodigy.deltas(rule, prodigy_rates, g, self.params)
        if solved.any():
            root = np.linalg.cholesky(hessian[np.ix_(solved, solved)])
            rates = np.where(deltas[solved], -deltas[solved], 1)
            low, high = (sides_of(self.settings) - self.params)[:, solved] / rates
            target = np.linalg.solve(root, g[solved])
            deltas[solved] *= lsq_linear(root.T, target, (-high, -low), "bvls", tol=1e-14).x
        return deltas, covers

    def _takes_own_rate(self, tensor):
        return self.rule_of(tensor) is self.settings["optimizer"]

    def _combined(self, every):
        weights, reduce = np.array([g.weight for g in every]), self.settings["reduce"]
        rows = np.array([g.values * g.scale for g in every])
        if isinstance(reduce, dict):
            return _robustly(reduce, rows[weights > 0]), None
        divisor = weights.sum() if reduce == "mean" else 1
        combined = (shares := weights / divisor) @ rows
        if privacy := self.settings["privacy"]:
            combined += (
                NOISE * privacy["noise_multiplier"] * self.settings["clip"]["each"] / divisor
            )
        for tensor, place in PLACES.items():
            if self.rule_of(tensor)["name"] == "average":
                combined[place] = weights @ rows[:, place] / weights.sum()
        if not self.needs_hessian:
            return combined, None
        return combined, np.tensordot(shares, [g.hessian for g in every], 1)

    def _update(self, tensor, rule, lr, at, g, is_sparse):
        name, w = rule["name"], self.params[at]
        _, t, m, v, more = self.point.moments.get(tensor) or (name, 0, *np.zeros((2, SIZE)), {})
        self.point.moments[tensor] = name, (t := t + 1), m, v, more
        if name == "soap":
            direction = soap_direction(rule, t, more, g.reshape(SHAPES[tensor]))
            return -lr * (direction + rule["weight_decay"] * w)
        if name == "average":
            return -g
        if name in ("sgd", "heavy", "heavy_in_numpy"):
            m[at] = rule["momentum"] * m[at] + g
            return -lr * m[at]
        if name == "adagrad":
            v[at] += g * g
            return -lr * g / (np.sqrt(v[at]) + rule["eps"])
        assert name == "adamw"
        first, second = rule["betas"]
        m[at] = first * m[at] + (1 - first) * g
        v[at] = second * v[at] + (1 - second) * g * g
        root = np.sqrt(1 - second**t)
        eps = rule["eps"] / root if is_sparse else rule["eps"]  # As torch's SparseAdam.
        direction = m[at] / (1 - first**t) / (np.sqrt(v[at]) / root + eps)
        return -lr * (direction + rule["weight_decay"] * w)


def _robustly(reduce, rows):
    if reduce["name"] == "median":
        return np.median(rows, axis=0)
    if reduce["name"] == "midrange":
        return (rows.min(axis=0) + rows.max(axis=0)) / 2
    if reduce["name"] == "krum":
        distances = np.sort(np.square(rows[:, None] - rows).sum(axis=2), axis=1)
        scores = distances[:, 1 : len(rows) - reduce["hostile"] - 1].sum(axis=1)
        return rows[np.argsort(scores, kind="stable")[: reduce["select"]]].mean(axis=0)
    cut = int(reduce["fraction"] * len(rows))
    return np.sort(rows, axis=0)[cut : len(rows) - cut].mean(axis=0)


def sides_of(settings):
    """The least and the greatest value of each parameter."""
    sides = np.full((2, SIZE), np.nan)
    for pattern, pair in (settings["bounds"] or {}).items():
        for tensor in (name for name in SHAPES if fnmatch(name, pattern)):
            for side, given in zip(sides, pair, strict=True):
                # A row for all rows and a flat list both repeat to the tensor's size.
                side[PLACES[tensor]] = np.resize(np.array(given, float), np.prod(SHAPES[tensor]))
    return np.where(np.isnan(sides), [[-np.inf], [np.inf]], sides)


def is_finite(gradients):
    return all(np.isfinite([*g.values, g.loss]).all() for g in gradients)


def _has_rows(gradients):
    """Whether their sum has only rows of the table."""
    with_table = [g for g in gradients if g.covers[PLACES["table"]].any()]
    return bool(with_table) and all(g.has_rows for g in with_table)

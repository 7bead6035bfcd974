"""An `Optimizer` driven as the service drives it, and inputs to drive it with."""

import numpy as np
import pytest
from pydantic import TypeAdapter

from gradwire.protocol.layout import Layout, Rows, Selection
from gradwire_service.optim import AnyRule, Optimizer, Rule

# Long enough for the vector loops and their remainders, with every rank that a rule tells apart.
SHAPES = {"tall": (13, 6), "wide": (3, 5), "vector": (37,), "stack": (2, 3, 4), "scalar": ()}
DTYPES = ["float32", "float64"]

_rules = TypeAdapter(AnyRule)


def rule(settings):
    return settings if isinstance(settings, Rule) else _rules.validate_python(settings)


def each(settings, slow=()):
    """Test parameters, named by their rules."""
    return [
        pytest.param(one, id=one["name"], marks=pytest.mark.slow if one["name"] in slow else ())
        for one in settings
    ]


def random_tensors(rng, dtype, shapes=SHAPES):
    return {name: np.asarray(rng.standard_normal(shape), dtype) for name, shape in shapes.items()}


def gradients(count, dtype, shapes=SHAPES, seed=1):
    """Gradients of changing size, with a tensor absent one time in five."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        scale = rng.uniform(0.2, 2)
        tensors = random_tensors(rng, dtype, shapes)
        present = [name for name in tensors if rng.random() > 0.2] or list(tensors)
        yield {name: np.asarray(tensors[name] * scale, dtype) for name in present}


class Run:
    def __init__(self, settings, dtype="float64", params=None, ema=None, group_of=None):
        self.rules = [rule(one) for one in (settings if group_of else [settings])]
        params = params or random_tensors(np.random.default_rng(0), dtype)
        self.layout = Layout({name: np.shape(value) for name, value in params.items()}, dtype)
        self.group_of = np.array(group_of or [0] * len(params))
        self.optimizer = Optimizer(self.layout, self.rules, self.group_of, ema)
        self.optimizer.replace_params(self.flat(params.values()))
        self.solution = None

    @property
    def params(self):
        return self.layout.split(self.optimizer.params.copy())

    @property
    def eval_params(self):
        return self.layout.split(self.optimizer.eval_params())

    def bits(self):
        arrays = {"params": self.optimizer.params, **self.optimizer.arrays()}
        return {name: array.tobytes() for name, array in arrays.items()}

    def flat(self, tensors):
        return np.concatenate([np.ravel(tensor) for tensor in tensors]).astype(self.layout.dtype)

    def reconfigure(self, settings, ema=None):
        self.rules = [rule(settings)]
        self.optimizer.reconfigure(self.rules, self.group_of, ema)

    def plan(self, grads, override=None, clip_value=None, clip_factor=1.0):
        given = dict(sorted((self.layout.index[name], grad) for name, grad in grads.items()))
        rows = {t: np.array(g.indices, int) for t, g in given.items() if isinstance(g, Rows)}
        rules = [rule(override)] if override else self.rules
        plan = self.optimizer.plan(
            Selection(self.layout, np.array(list(given)), rows),
            rules=rules,
            rates=[one.lr for one in rules],
            clip_value=clip_value,
            clip_factor=clip_factor,
        )
        gradient = self.flat(g.values if t in rows else g for t, g in given.items())
        gradient.flags.writeable = False
        return plan, gradient

    def step(self, grads, hessian=None, **options):
        """The deltas by name, or None if the preview refuses."""
        plan, gradient = self.plan(grads, **options)
        if hessian is None and any(one.extras for one in self.rules):
            hessian = np.eye(self.layout.size) + 0.1
        extras = {} if hessian is None else {"hessian": hessian}
        self.solution = self.optimizer.solve(plan, gradient, extras)
        recorded = self.solution.arrays
        delta = np.full_like(gradient, np.nan)
        if not self.optimizer.preview(plan, gradient, delta, 0, delta.size, recorded):
            return None
        self.optimizer.apply(plan, gradient, recorded)
        return {self.layout.names[tensor]: view for tensor, view in plan.selection.split(delta)}


def assert_close(ours, theirs, tolerance):
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert np.shape(ours[name]) == np.shape(theirs[name]), name
        np.testing.assert_allclose(ours[name], theirs[name], tolerance, tolerance, err_msg=name)

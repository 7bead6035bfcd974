"""State through saving, changes of settings and long runs."""

import hashlib
import json
import math
from pathlib import Path

import numpy as np
import pytest

from gradwire_service.optim import NumpyRule, Optimizer, optimizer_bytes
from tests.optim.engine import DTYPES, SHAPES, Run, assert_close, each, gradients, rule
from tests.optim.settings import RULE_SETTINGS, UPDATE_RULES


def after(steps, settings, dtype="float64", **options):
    run = Run(settings, dtype, **options)
    for grads in gradients(steps, dtype):
        run.step(grads)
    return run


@pytest.mark.parametrize("view", [Optimizer.arrays, Optimizer.named_arrays])
@pytest.mark.parametrize("settings", each(RULE_SETTINGS))
def test_a_restored_optimizer_continues_on_the_same_bits(settings, view):
    run, restored = after(10, settings, "float32", ema=0.8), Run(settings, "float32", ema=0.8)
    restored.optimizer.replace_params(run.optimizer.params)
    for name, array in view(restored.optimizer).items():
        array[...] = view(run.optimizer)[name]
    for grads in gradients(10, "float32", seed=2):
        assert_close(run.step(grads), restored.step(grads), 0)
    assert restored.bits() == run.bits()
    assert_close(restored.eval_params, run.eval_params, 0)


def test_the_arrays_after_a_change_are_those_of_a_new_optimizer():
    def form(run):
        return [(name, a.shape, a.dtype) for name, a in run.optimizer.arrays().items()]

    run = Run("sgd")
    assert list(run.optimizer.arrays()) == ["step"]
    for number, settings in enumerate(RULE_SETTINGS):
        ema = 0.5 if number % 3 else None
        run.reconfigure(settings, ema)
        assert form(run) == form(Run(settings, ema=ema))


@pytest.mark.parametrize("ema", [None, 0.9])
@pytest.mark.parametrize(
    "name", [name for name in UPDATE_RULES if name != "muon"]
)  # Its parts differ.
def test_the_declared_bytes_are_those_of_the_float32_arrays(name, ema):
    run = Run(name, "float32", ema=ema)
    arrays = [run.optimizer.params, *run.optimizer.arrays().values()]
    held = sum(array.nbytes for array in arrays if array.dtype == np.float32)
    assert optimizer_bytes(run.layout, run.rules, run.group_of, ema) == held


def test_a_change_keeps_the_state_that_means_the_same():
    run = after(5, "adam")
    before = run.bits()
    run.reconfigure({"name": "adam", "lr": 0.5, "betas": [0.5, 0.5]})
    assert run.bits() == before
    run.reconfigure({"name": "adamw", "amsgrad": True})
    assert run.bits() == before | {"max_exp_avg_sq": bytes(run.layout.nbytes)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("sgd", {"name": "sgd", "momentum": 0.9, "dampening": 0.5}),
        ({"name": "sgd", "momentum": 0.9}, "muon"),
        ("adam", "nadam"),
        ("adam", "schedule_free_adamw"),
        ("adam", {"name": "adagrad", "initial_accumulator_value": 2}),
    ],
)
def test_a_change_starts_other_state_afresh(old, new):
    run = after(5, old)
    run.reconfigure(new, ema=0.9)
    assert run.bits() == Run(new, params=run.params, ema=0.9).bits()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "ema"),
    [("adam", 0.9), ({"name": "asgd", "t0": 1}, None), ("schedule_free_adamw", None)],
)
def test_replacing_a_parameter_restarts_its_average_alone(settings, ema):
    run = after(10, settings, ema=ema)
    before, expected, values = run.bits(), run.optimizer.eval_params(), run.optimizer.params.copy()
    assert not np.array_equal(expected, values)
    values[3] = expected[3] = 50
    run.optimizer.replace_params(values)
    assert np.array_equal(run.optimizer.eval_params(), expected)
    changed = {name for name, bits in run.bits().items() if bits != before[name]}
    assert changed <= {"params", "ema", "ax", "z"}


@pytest.mark.parametrize("settings", each({"name": name} for name in UPDATE_RULES))
def test_counts_go_on_past_32_bits(settings):
    run = after(3, settings, "float32")
    run.optimizer.arrays()["step"][:] = 2**40
    assert run.step({"tall": np.ones((13, 6))})["tall"].any()
    assert run.optimizer.arrays()["step"].tolist() == [2**40 + 1, *[2**40] * 4]


@pytest.mark.slow
@pytest.mark.parametrize("settings", each(RULE_SETTINGS))
def test_fading_gradients_leave_nothing_subnormal_or_infinite(settings):
    eps = {"eps": 0} if isinstance(settings.get("eps"), float) else {}
    settings = settings | eps | {"weight_decay": 0}
    run = Run(settings, "float32", {"w": np.linspace(-1, 1, 6).reshape(2, 3)}, ema=0.5)
    for step in range(600):
        assert run.step({"w": np.full((2, 3), 0.7**step)})
        for array in run.optimizer.arrays().values():
            if array.dtype.kind == "f":
                assert ((array == 0) | (abs(array) >= np.finfo(array.dtype).tiny)).all()


def test_decay_takes_a_parameter_to_zero_and_not_to_a_subnormal():
    run = Run({"name": "adamw", "lr": 1, "weight_decay": 0.25}, "float32", {"w": 1e-36})
    for _ in range(20):
        run.step({"w": 0})
    assert run.params["w"] == 0


@pytest.mark.slow
def test_centered_rmsprop_survives_a_constant_gradient():
    run = Run({"name": "rmsprop", "centered": True, "alpha": 0.9}, "float32", {"w": np.ones(200)})
    assert all(run.step({"w": np.linspace(0.1, 7, 200)}) for _ in range(500))


def digest(settings, dtype):
    """Of a run on inputs that depend on no library's random numbers and on no BLAS."""

    def values(seed, size):
        return ((np.arange(size) + 31 * seed) ** 2 * 7919 % 2003 / 1001 - 1).astype(dtype)

    params = {name: values(0, int(np.prod(s))).reshape(s) for name, s in SHAPES.items()}
    run = Run(settings, dtype, params, ema=0.8)
    for step in range(1, 30):
        present = [name for place, name in enumerate(SHAPES) if (step + place) % 4]
        plan, gradient = run.plan({name: values(step, params[name].size) for name in present})
        recorded = {"solved": values(-step, gradient.size) / 64}
        if isinstance(own := run.rules[0], NumpyRule):
            states = [own.state_shapes(SHAPES[name]).values() for name in present]
            sizes = [math.prod(shape) for state in states for shape in state]
            recorded["new_state"] = np.append(np.ones(len(sizes), dtype), values(step, sum(sizes)))
        elif own.shared:
            recorded = run.optimizer.solve(plan, gradient, {}).arrays
        run.optimizer.apply(plan, gradient, recorded)
    bits = b"".join(name.encode() + bits for name, bits in sorted(run.bits().items()))
    return hashlib.sha256(bits).hexdigest()[:16]


@pytest.mark.every_case
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("settings", each({"name": name} for name in UPDATE_RULES))
def test_bits_are_those_that_stored_journals_were_written_with(settings, dtype):
    pinned = json.loads(Path(__file__).with_name("bits.json").read_text())[settings["name"]][dtype]
    same_rule = [one for one in RULE_SETTINGS if one["name"] == settings["name"]]
    assert [digest(rule(one), dtype) for one in same_rule] == pinned

"""What the service relies on in a preview and in applying it."""

import itertools

import numpy as np
import pytest

from gradwire.protocol.errors import Invalid
from gradwire.protocol.layout import Rows
from gradwire_service.optim import Average
from tests.optim.engine import DTYPES, SHAPES, Run, assert_close, each, gradients, rule
from tests.optim.settings import RULE_SETTINGS, UPDATE_RULES

EVERY_RULE = each(RULE_SETTINGS)
DEFAULTS = each({"name": name} for name in UPDATE_RULES)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("settings", EVERY_RULE)
def test_a_caller_adding_the_previews_holds_the_same_bits(settings, dtype):
    run, twin = Run(settings, dtype, ema=0.9), Run(settings, dtype, ema=0.9)
    caller = run.params
    for grads in gradients(10, dtype):
        deltas = run.step(grads)
        for name, delta in deltas.items():
            caller[name] += delta
        assert run.flat(caller.values()).tobytes() == run.optimizer.params.tobytes()

        recorded = run.solution.arrays
        (plan, gradient), before = twin.plan(grads), twin.bits()
        sent = np.empty_like(gradient)
        assert twin.optimizer.preview(plan, gradient, sent, 0, sent.size, recorded)
        assert twin.bits() == before
        twin.optimizer.apply(plan, gradient, recorded, sent)
        assert twin.bits() == run.bits()


@pytest.mark.parametrize("settings", each(s for s in RULE_SETTINGS if rule(s).elementwise))
def test_ranges_give_the_bits_of_the_whole_and_write_nothing_else(settings):
    run = Run([settings, {"name": "adam"}], "float32", group_of=[0, 1, 0, 0, 1])
    rng = np.random.default_rng(2)
    for grads in gradients(10, "float32"):
        grads["stack"] = Rows([1], rng.standard_normal((1, 3, 4)))
        plan, gradient = run.plan(grads)
        assert plan.elementwise
        whole = run.flat(run.step(grads, clip_factor=0.0).values())  # Moves the state on.
        assert run.optimizer.preview(plan, gradient, whole, 0, whole.size)
        cuts = [0, *np.sort(rng.integers(0, whole.size, 5)).tolist(), whole.size]
        for start, stop in itertools.pairwise(cuts):
            part, expected = np.full((2, whole.size), 7, np.float32)
            expected[start:stop] = whole[start:stop]
            assert run.optimizer.preview(plan, gradient, part, start, stop)
            assert part.tobytes() == expected.tobytes()


@pytest.mark.parametrize("settings", EVERY_RULE)
def test_clipping_comes_before_decay_and_the_rule(settings):
    run, twin = Run(settings), Run(settings)
    for grads in gradients(5, "float64"):
        clipped = {name: np.clip(g, -0.7, 0.7) * 0.3 for name, g in grads.items()}
        assert_close(run.step(grads, clip_value=0.7, clip_factor=0.3), twin.step(clipped), 0)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("settings", DEFAULTS)
def test_a_value_that_is_not_finite_is_refused_even_if_clipped(settings, bad):
    run = Run(settings, "float32")
    before = run.bits()
    for place in (0, 40, 77):
        g = np.ones(78)
        g[place] = bad
        assert run.step({"tall": g}) is None
        assert run.step({"tall": g}, clip_value=1.0) is None
    assert run.bits() == before


@pytest.mark.parametrize("settings", DEFAULTS)
def test_huge_gradients_are_refused_or_leave_everything_finite(settings):
    run = Run(settings, "float32")
    for size in (1e15, 1e19, -1e30, 3e38, 3e38, -3e38):
        run.step({name: np.full(shape, size) for name, shape in SHAPES.items()})
        assert np.isfinite(run.optimizer.params).all()
        assert all(np.isfinite(array).all() for array in run.optimizer.arrays().values())


def test_overflow_of_the_state_or_of_the_parameters_is_refused():
    assert Run("adam", "float32").step({"scalar": 1e30}) is None
    assert Run({"name": "adam", "lr": 1e38}, "float32", {"w": 3e38}).step({"w": -1}) is None


@pytest.mark.parametrize("settings", DEFAULTS)
def test_zero_over_zero_is_plus_zero(settings):
    eps = {"eps": [0, 0] if settings["name"] == "adafactor" else 0}
    eps = eps if "eps" in UPDATE_RULES[settings["name"]].model_fields else {}
    zeros = {name: np.zeros(shape) for name, shape in {**SHAPES, "empty": (0, 3)}.items()}
    run = Run(settings | eps, "float32", zeros, ema=0.5)
    for _ in range(8):
        assert not any(run.flat(run.step(zeros).values()).tobytes())


def test_a_lossy_delta_moves_the_parameters_but_not_the_state():
    run, twin = (Run("adam", params={"w": [1.0, 2.0]}) for _ in range(2))
    run.optimizer.apply(*run.plan({"w": [3.0, 4.0]}), sent=np.array([0.5, -0.25]))
    twin.step({"w": [3.0, 4.0]})
    assert run.bits() == twin.bits() | {"params": np.array([1.5, 1.75]).tobytes()}


@pytest.mark.slow
def test_each_group_gets_what_its_rule_gives_alone():
    settings = [{"name": name, "lr": 0.05} for name in ("muon", "adafactor", "nadam", "lamb")]
    group_of = [0, 1, 0, 2, 3]
    mixed, alone = Run(settings, group_of=group_of), [Run(one) for one in settings]
    for grads in gradients(10, "float64"):
        deltas = [run.step(grads) for run in alone]
        expected = {name: deltas[group_of[mixed.layout.index[name]]][name] for name in grads}
        assert_close(mixed.step(grads), expected, 0)


def test_an_average_is_outside_clip_and_rate():
    run = Run(["adam", Average()], params={"w": 1.0, "buffer": 1.0}, group_of=[0, 1])
    assert run.step({"w": 3, "buffer": 0.25}, clip_value=0.1, clip_factor=0.5)["buffer"] == -0.25


def test_options_can_be_overridden_for_one_step():
    settings = {"name": "sgd", "lr": 1, "momentum": 0.5}
    run = Run(settings, params={"w": 0.0})
    overrides = [None, settings | {"momentum": 0}, settings | {"momentum": 0.25}, None]
    assert [run.step({"w": 1}, override=one)["w"] for one in overrides] == [-1, -1, -1.25, -1.625]


def test_an_override_cannot_ask_for_new_state():
    with pytest.raises(Invalid, match=r"max_exp_avg_sq.*PATCH"):
        Run("adam").plan({"scalar": 1}, override={"name": "adam", "amsgrad": True})
    with pytest.raises(Invalid, match="adam to sgd"):
        Run("adam").plan({"scalar": 1}, override="sgd")


def test_an_unaligned_gradient_gives_the_same_bits():
    run = Run("adam", "float32")
    plan, gradient = run.plan(next(gradients(1, "float32")))
    unaligned = np.frombuffer(b"x" + gradient.tobytes(), np.float32, offset=1)
    deltas = np.empty((2, gradient.size), np.float32)
    for values, delta in zip((gradient, unaligned), deltas, strict=True):
        assert run.optimizer.preview(plan, values, delta, 0, delta.size)
    assert deltas[0].tobytes() == deltas[1].tobytes()


def test_arrays_that_a_kernel_would_overrun_are_refused():
    run = Run("adam", "float32")
    plan, gradient = run.plan({"vector": np.ones(37)})
    for delta in (np.ones(36, "f4"), np.ones(37, "f2"), np.ones(74, "f4")[::2], gradient):
        with pytest.raises(ValueError, match=r"contiguous|read-only"):
            run.optimizer.preview(plan, gradient, delta, 0, 37)
    run.reconfigure("sgd")
    with pytest.raises(ValueError, match="reconfigure"):
        run.optimizer.apply(plan, gradient)

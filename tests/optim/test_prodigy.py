"""Prodigy against Optax's and pytorch-optimizer's, and its one estimate for many tensors."""

import inspect

import numpy as np
import pytest

from gradwire.protocol.errors import Invalid
from gradwire_service.optim import RULES, check_together
from tests.optim.engine import SHAPES, Run, assert_close, random_tensors, rule
from tests.optim.settings import RULE_SETTINGS

pytestmark = pytest.mark.slow

SETTINGS = [one for one in RULE_SETTINGS if one["name"] == "prodigy"]
QUICK = {"name": "prodigy", "d0": 0.01}
TARGET = random_tensors(np.random.default_rng(7), "float64")
THEIR_NAMES = {
    "decoupled_weight_decay": "weight_decouple",
    "use_bias_correction": "bias_correction",
}


def slopes(params, step, absent=0.0):
    """A noisy bowl's gradients. They point somewhere, so that d has a distance to find."""
    rng = np.random.default_rng(step)
    noise = random_tensors(rng, "float64")
    present = [name for name in params if rng.random() >= absent] or list(params)
    return {name: params[name] - TARGET[name] + noise[name] for name in present}


def train(run, steps, **options):
    for step in steps:
        assert run.step(slopes(run.params, step), **options)
    return run


def d_of(run):
    (d,) = set(run.optimizer.arrays()["d"].tolist())
    return d


@pytest.fixture
def torch():
    import torch

    torch.set_default_dtype(torch.float64)  # The oracle keeps its sums in the default type.
    yield torch
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float64", 1e-10)])
@pytest.mark.parametrize("settings", [{"name": "prodigy"}, *SETTINGS])
def test_100_steps_match_pytorch_optimizers(torch, settings, dtype, tolerance):
    from pytorch_optimizer import Prodigy

    run = Run(settings, dtype)
    (own,), theirs = run.rules, {name: torch.tensor(w) for name, w in run.params.items()}
    options = own.model_dump(exclude={"name"}, exclude_none=True)
    oracle = Prodigy(theirs.values(), **{THEIR_NAMES.get(k, k): v for k, v in options.items()})
    for step in range(100):
        grads = slopes(run.params, step, absent=0.2)
        grads = {name: np.asarray(-g if own.maximize else g, dtype) for name, g in grads.items()}
        run.step(grads)
        for name, w in theirs.items():
            w.grad = torch.tensor(grads[name]) if name in grads else None
        oracle.step()
        assert_close(run.params, {name: w.numpy() for name, w in theirs.items()}, tolerance)
        assert d_of(run) == pytest.approx(oracle.param_groups[0]["d"], rel=tolerance)
    assert d_of(run) > 3 * own.d0
    state = {
        f"{s}/{name}": v.numpy() for name in theirs for s, v in oracle.state[theirs[name]].items()
    }
    ours = run.optimizer.named_arrays()
    for key, array in state.items():
        np.testing.assert_allclose(ours[key], array, atol=10 * tolerance * abs(array).max())


@pytest.mark.parametrize("safeguard", [False, True])
def test_100_steps_match_optaxs(safeguard):
    import jax
    import optax

    betas, settings = (0.8, 0.95), {"beta3": 0.9, "eps": 0.05, "weight_decay": 0.1}
    settings |= {"safeguard_warmup": safeguard}
    ours = {"lr": 0.7, "betas": betas, "d_coef": 1.5, "use_bias_correction": True}
    run = Run(QUICK | ours | settings)
    chain = optax.contrib.prodigy(0.7, betas, estim_lr0=0.01, estim_lr_coef=1.5, **settings)
    with jax.enable_x64(True):
        state, update = chain.init(theirs := run.params), jax.jit(chain.update)
        for step in range(100):
            run.step(grads := slopes(run.params, step))
            deltas, state = update(grads, state, theirs)
            theirs = optax.apply_updates(theirs, deltas)
        assert_close(run.params, {name: np.asarray(w) for name, w in theirs.items()}, 1e-10)
        assert d_of(run) == pytest.approx(float(state.estim_lr), rel=1e-10)
    assert d_of(run) > 0.03


def test_it_has_the_oracles_defaults():
    from pytorch_optimizer import Prodigy

    theirs = inspect.signature(Prodigy).parameters
    for option, value in RULES["prodigy"]().model_dump(exclude={"name", "growth_rate"}).items():
        assert value == theirs[THEIR_NAMES.get(option, option)].default


@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e3])
def test_it_finds_the_minimum_at_any_scale_with_no_rate(scale):
    target = scale * np.linspace(-1, 2, 50)
    run = Run("prodigy", "float32", {"w": np.zeros(50)})
    for _ in range(400):
        run.step({"w": run.params["w"] - target})
    np.testing.assert_allclose(run.params["w"], target, atol=0.01 * scale)


def test_groups_share_one_estimate():
    together = train(Run(QUICK), range(20))
    grouped = train(Run([QUICK, QUICK], group_of=[0, 1, 1, 0, 1]), range(20))
    assert grouped.bits() == together.bits()


@pytest.mark.parametrize("other", [QUICK | {"lr": 0, "weight_decay": 0.5}, "adam", "muon", "soap"])
def test_frozen_groups_and_other_rules_take_no_part(other):
    mixed = Run([other, QUICK], group_of=[0, 0, 1, 1, 1])
    alone = Run(QUICK, params={name: mixed.params[name] for name in list(SHAPES)[2:]})
    others = Run(other, params={name: mixed.params[name] for name in list(SHAPES)[:2]})
    for step in range(20):
        grads = slopes(mixed.params, step)
        expected = [run.step({name: grads[name] for name in run.params}) for run in (alone, others)]
        assert_close(mixed.step(grads), expected[0] | expected[1], 0)
    assert d_of(mixed) == d_of(alone) > 0.01


def test_a_groups_rate_scales_its_steps():
    halved = Run([QUICK, QUICK | {"lr": 0.5}], group_of=[0, 0, 1, 0, 0])
    ours, plain = (run.step(slopes(run.params, 0)) for run in (halved, Run(QUICK)))
    assert_close(ours, plain | {"vector": plain["vector"] / 2}, 1e-15)


@pytest.mark.parametrize("steps", [0, 10])
def test_an_update_at_a_rate_of_zero_changes_only_the_counts(steps):
    run = train(Run(QUICK | {"weight_decay": 0.1}), range(steps))
    before = run.bits()
    train(run, [steps], override=QUICK | {"lr": 0})
    assert {name for name, bits in run.bits().items() if bits != before[name]} == {"step"}


def test_new_parameters_restart_p0_where_they_differ_and_keep_d():
    run = train(Run(QUICK), range(20))
    before, p0, values = (
        run.bits(),
        run.optimizer.arrays()["p0"].copy(),
        run.optimizer.params.copy(),
    )
    values[3] = p0[3] = 50
    run.optimizer.replace_params(values)
    assert run.bits() == before | {"params": values.tobytes(), "p0": p0.tobytes()}


def test_a_tensor_that_joins_later_takes_the_estimate_and_starts_where_it_is():
    run = train(Run(["adam", QUICK], group_of=[0, 1, 1, 1, 1]), range(20))
    d, start = d_of(run), run.params["tall"]
    run.rules = [rule(QUICK)] * 2
    run.optimizer.reconfigure(run.rules, run.group_of, None)
    delta = run.step({"tall": np.ones((13, 6))})["tall"]
    np.testing.assert_allclose(delta, -d * 0.1 / np.sqrt(0.001), rtol=1e-5)
    assert np.array_equal(run.optimizer.named_arrays()["p0/tall"], start)
    assert d_of(run) >= d


def test_a_step_records_only_the_estimate():
    run = train(Run(QUICK, "float32"), [0])
    assert [array.nbytes for array in run.solution.arrays.values()] == [32]


@pytest.mark.parametrize(
    ("option", "value", "named"),
    [
        ("d0", 0.1, "d0"),
        ("d_coef", 2, "d_coef"),
        ("growth_rate", 2, "growth_rate"),
        ("beta3", 0.5, "beta3"),
        ("betas", [0.9, 0.5], "beta3"),
    ],
)
def test_groups_must_agree_on_the_options_of_the_estimate(option, value, named):
    agreeing = [rule(QUICK), rule("adam"), rule(QUICK | {"lr": 2, "betas": [0.5, 0.999]})]
    check_together(agreeing)
    with pytest.raises(Invalid, match=f"need the same {named}"):
        check_together([*agreeing, odd := rule(QUICK | {option: value})])
    run = Run([QUICK, QUICK], group_of=[0, 1, 1, 0, 1])
    run.rules[1] = odd
    with pytest.raises(Invalid, match=f"need the same {named}"):
        run.plan({"scalar": 1})

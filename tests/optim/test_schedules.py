import itertools
import math
import sys

import msgspec
import numpy as np
import pytest
from pydantic import TypeAdapter, ValidationError

from gradwire_service.optim import AnySchedule, Progress
from gradwire_service.optim.search import Search, Trial
from tests.optim.settings import SCHEDULE_SETTINGS

_schedules = TypeAdapter(AnySchedule)


def schedule(name, **options):
    return _schedules.validate_python({"name": name, **options})


def rates(one, count, lr=0.1):
    return [one.rate(lr, k, Progress()) for k in range(count)]


def in_torch(kind, lr, **options):
    import torch

    optimizer = torch.optim.SGD([torch.zeros(1)], lr=lr)
    scheduler = getattr(torch.optim.lr_scheduler, kind)(optimizer, **options)
    optimizer.step()
    return scheduler, optimizer.param_groups[0]


@pytest.mark.parametrize(
    ("one", "formula"),
    [
        (schedule("constant", warmup_steps=4), lambda k: min(1, (k + 1) / 4)),
        (schedule("power", steps=4, power=1.5), lambda k: 1 / (1 + k / 4) ** 1.5),
        (schedule("power", steps=4, warmup_steps=3), lambda k: min(1, (k + 1) / 3) / (1 + k / 4)),
        (schedule("exponential", steps=8), lambda k: 0.1 ** (k / 8)),
        (schedule("exponential", steps=4, factor=0.5, staircase=True), lambda k: 0.5 ** (k // 4)),
        (schedule("linear", total_steps=10, min_lr=0.02), lambda k: max(0.2, 1 - 0.08 * k)),
        (schedule("cosine", total_steps=9), lambda k: math.cos(math.pi * min(k, 9) / 18) ** 2),
        (
            schedule("cosine", total_steps=30, restarts=2, restart_decay=0.5),
            lambda k: 0.5 ** (k // 10) * math.cos(math.pi * (k % 10) / 20) ** 2 * (k < 30),
        ),
        (schedule("wsd", total_steps=30), lambda k: np.interp(k, [27, 30], [1, 0])),
        (
            schedule("wsd", total_steps=20, decay_steps=8, decay_shape="sqrt", min_lr=0.01),
            lambda k: 1 - 0.9 * np.interp(k, [12, 20], [0, 1]) ** 0.5,
        ),
        (
            schedule("cyclic", step_size_up=4, total_steps=10),
            lambda k: np.interp(k, [0, 4, 8, 10], [0, 1, 0, 0.5]),
        ),
    ],
)
def test_rates_follow_their_formulas(one, formula):
    assert rates(one, 40) == pytest.approx([0.1 * formula(k) for k in range(40)], abs=1e-15)


def test_piecewise_gives_its_values_exactly_whatever_lr_is():
    one = schedule("piecewise", boundaries=[1, 2.5], values=[0.3, 0.07, 0.011], steps_per_epoch=2)
    for lr in (0, 0.1, 7):
        assert rates(one, 6, lr) == [0.3, 0.3, 0.07, 0.07, 0.07, 0.011]
    assert one.factor(0.1, 0, Progress()) == pytest.approx(3)


_CYCLES = {"step_size_up": 3, "step_size_down": 5, "gamma": 0.9}
_ONE_CYCLES = [
    {"total_steps": 35},
    {"total_steps": 35, "pct_start": 0.25, "div_factor": 10, "final_div_factor": 50}
    | {"three_phase": True, "anneal_strategy": "linear"},
]


@pytest.mark.parametrize(
    ("one", "kind", "options"),
    [
        (schedule("cosine", total_steps=35), "CosineAnnealingLR", {"T_max": 35}),
        (
            schedule("cosine", total_steps=35, restarts=2, restart_growth=2, min_lr=0.01),
            "CosineAnnealingWarmRestarts",
            {"T_0": 5, "T_mult": 2, "eta_min": 0.01},
        ),
        *[(schedule("one_cycle", **o), "OneCycleLR", o | {"max_lr": 0.1}) for o in _ONE_CYCLES],
        *[
            (
                schedule("cyclic", mode=mode, min_lr=0.01, **_CYCLES),
                "CyclicLR",
                {"mode": mode, "base_lr": 0.01, "max_lr": 0.1, **_CYCLES},
            )
            for mode in ("triangular", "triangular2", "exp_range")
        ],
    ],
)
def test_rates_match_torch(one, kind, options):
    scheduler, group = in_torch(kind, 0.1, **options)
    for rate in rates(one, 35):
        assert rate == pytest.approx(group["lr"], rel=1e-12)
        scheduler.step()


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("threshold_mode", ["rel", "abs"])
@pytest.mark.parametrize("limit", [{"min_lr": 0.004}, {"eps": 0.003}])
def test_plateau_matches_torch(mode, threshold_mode, limit):
    options = {"factor": 0.7, "patience": 2, "threshold": 0.05, "cooldown": 2, **limit}
    options |= {"mode": mode, "threshold_mode": threshold_mode}
    scheduler, group = in_torch("ReduceLROnPlateau", 0.1, **options)
    one, progress = schedule("plateau", **options), Progress()
    values = 5 * np.exp(np.random.default_rng(1).normal(0, 0.05, 150).cumsum())
    values[7] = np.nan
    for value in values.tolist():
        scheduler.step(value)
        progress = one.after_metric(progress, value, 0.1)
        assert one.rate(0.1, 0, progress) == pytest.approx(group["lr"], rel=1e-12)
    assert group["lr"] < 0.01


def test_plateau_sees_a_negative_metric_stall():
    one, progress = schedule("plateau", patience=2), Progress()
    scales = [(progress := one.after_metric(progress, -1.0, 0.1)).scale for _ in range(7)]
    assert scales == pytest.approx([1, 1, 1, 0.1, 0.1, 0.1, 0.01])


def test_plateau_can_watch_the_mean_loss_instead():
    one, progress = schedule("plateau", every=2, patience=0, factor=0.5), Progress()
    assert one.needs_loss(progress)
    assert one.after_metric(progress, 1.0, 0.1) == progress
    scales = []
    for loss in [4, 4, 1, 5, 6, 1, math.nan, 0, 1, 1]:
        progress = one.after_update(progress, loss, 0.1)
        scales.append(progress.scale)
    assert scales[1::2] == [1, 1, 0.5, 0.25, 0.25]


@pytest.mark.parametrize("settings", SCHEDULE_SETTINGS, ids=lambda settings: settings["name"])
def test_past_the_end_the_rate_stays_and_warm_up_comes_first(settings):
    one, cold = schedule(**settings), schedule(**settings | {"warmup_steps": 0})
    assert np.divide(rates(one, 4), rates(cold, 4)) == pytest.approx([1 / 3, 2 / 3, 1, 1])
    if end := settings.get("total_steps"):
        assert len(set(rates(one, 3 * end)[end:])) == 1


@pytest.mark.parametrize("settings", SCHEDULE_SETTINGS, ids=lambda settings: settings["name"])
def test_degenerate_settings_are_refused_or_give_finite_rates(settings):
    extremes = [0, 5e-324, 1e-9, 0.5, 1, 2, 100, 10**6, 2**53, sys.float_info.max]
    numbers = [key for key, value in settings.items() if type(value) in (int, float)]
    pairs = itertools.product(itertools.product(numbers, extremes), [{}, {"total_steps": 1}])
    for (key, value), short in pairs:
        try:
            one = schedule(**settings | short | {key: value})
        except ValidationError:
            continue
        for lr, k in itertools.product([0, 5e-324, 0.1, 1e308], [0, 1, 2, 50, 2**62]):
            progress = Progress()
            for loss in (1e308, -1e308, 0.0, math.inf, None):
                progress = one.after_update(progress, loss, lr)
                if isinstance(one, Search) and one.is_active(progress):
                    trial = Trial(None if loss == math.inf else loss, np.ones(1))
                    progress = one.judge(progress, trial).progress
            assert msgspec.json.decode(msgspec.json.encode(progress), type=Progress) == progress
            assert 0 <= one.factor(lr, k, progress) < math.inf, (key, value, lr, k)
            assert 0 <= one.rate(lr, k, progress) < math.inf

"""A whole training job on slow links: its steps, what each codec costs, and the time to a loss."""

import math
import sys
from collections.abc import Iterable, Mapping
from itertools import pairwise
from statistics import fmean

from benchmarks.tables import Rows, with_ratio
from benchmarks.training.methods import (
    DDP,
    Gradwire,
    GradwireRounds,
    HalfDDP,
    LocalSGD,
    Method,
    PowerSGD,
)
from benchmarks.training.switch import Links
from benchmarks.training.team import Result, Run, team_on, warm_up_steps

_LENGTH, _GOAL = 600, 1.36
_SLOW, _UNLIMITED = Links(4, "20mbit"), Links(4, None)
_LOSSLESS, _INT4 = Gradwire(), Gradwire("int4")
_STREAMING = GradwireRounds(8, "int4", outer_lr=1.4, fragments=4, delay=1, ramp_rounds=90)

_LINKS = {
    "4 workers, 20 Mb/s": _SLOW,
    "8 workers": _SLOW._replace(workers=8),
    "100 Mb/s": _SLOW._replace(rate="100mbit"),
    "50 ms round trip": _SLOW._replace(rtt_ms=50),
}
# Each row's method, and the peer that its ratio is to.
_STEPPERS: dict[str, tuple[Method, Method | None]] = {
    "DDP": (DDP(), None),
    "DDP, fp16 hook": (HalfDDP(), None),
    "DDP, PowerSGD at rank 16": (PowerSGD(rank=16), None),
    "**Gradwire, lossless** (against DDP)": (_LOSSLESS, DDP()),
    "Gradwire, `int8`": (Gradwire("int8"), None),
    "**Gradwire, `int4`** (against PowerSGD)": (_INT4, PowerSGD(rank=16)),
    "Gradwire, `int4`, `overlap=False`": (Gradwire("int4", overlap=False), PowerSGD(rank=16)),
}
# A step that waits seconds for the link hardly varies, so few are timed.
_TIMED_STEPS: dict[Method, int] = {DDP(): 4, HalfDDP(): 5, _LOSSLESS: 6}
_USUAL_TIMED_STEPS = 18

# Each row's wire, and its number of seeds.
_CODECS = {
    "lossless": (None, 3),
    "`bfloat16`": ("bfloat16", 1),
    "`int8`": ("int8", 1),
    "`int4`": ("int4", 3),
    "`low_rank`, rank 16": ('{"name": "low_rank", "rank": 16}', 1),
    "`top_k`, 2%": ('{"name": "top_k", "fraction": 0.02}', 1),
}

# Each row's method, and its schedule's length. docs/speed.md says how these were chosen.
_RACERS: dict[str, tuple[Method, int]] = {
    "DDP": (DDP(), _LENGTH),
    "DDP, fp16 hook": (HalfDDP(), _LENGTH),
    "DDP, PowerSGD at rank 4": (PowerSGD(rank=4), 1200),
    "Local SGD, every 150 steps": (LocalSGD(150), 1800),
    "Gradwire, lossless": (_LOSSLESS, _LENGTH),
    "Gradwire, `int4`": (_INT4, _LENGTH),
    "Gradwire, streaming local rounds, `int4`": (_STREAMING, 720),
}
# These compute the mean gradient as Gradwire does, so they take its curve once that is checked.
_LIKE_LOSSLESS, _STEPS_TO_COMPARE, _TOLERANCE = (DDP(), HalfDDP()), 20, 1e-3
_EVALUATED_SHARES = (0.05, 0.1, 0.2, 0.35, 0.5, 0.6, 0.65, 0.75, 0.8, 0.85, 0.9, 0.95, 1)

_results: dict[tuple[Links, Run], Result] = {}
"""Tables that are measured together share their runs."""


def step_times() -> Rows:
    methods = [method for method, _ in _STEPPERS.values()]
    columns = [_means_ms(links, methods) for links in _LINKS.values()]
    rows: Rows = [["ms a step", *_LINKS]]
    for name, (method, peer) in _STEPPERS.items():
        cells = [
            with_ratio(ms[method], ms[peer] / ms[method]) if peer else ms[method] for ms in columns
        ]
        rows.append([name, *cells])
    return rows


def codecs() -> Rows:
    runs = {
        name: [_whole_run(Gradwire(wire), _LENGTH, seed) for seed in range(seeds)]
        for name, (wire, seeds) in _CODECS.items()
    }
    results = _measure(_UNLIMITED, [run for each in runs.values() for run in each])
    losses = {name: [results[run].losses[_LENGTH] for run in each] for name, each in runs.items()}
    rows: Rows = [["`wire`", "kB up", "kB down", "final loss, by seed", "against lossless"]]
    for name, own in losses.items():
        first = results[runs[name][0]]
        excess = fmean(own) / fmean(losses["lossless"][: len(own)]) - 1
        by_seed = ", ".join(f"{loss:.3f}" for loss in own)
        kilobytes = first.sent_bytes / 1000, first.received_bytes / 1000
        rows.append([name, *kilobytes, by_seed, None if name == "lossless" else f"{excess:+z.2%}"])
    return rows


def time_to_loss() -> Rows:
    race = _race()
    steps = {name: steps_to_reach(_GOAL, losses) for name, (_, losses) in race.items()}
    seconds = {name: steps[name] * ms / 1000 for name, (ms, _) in race.items()}
    best_peer = min(time for name, time in seconds.items() if "Gradwire" not in name)
    rows: Rows = [[f"To a loss of {_GOAL}", "schedule", "steps", "ms a step", "seconds"]]
    for name, (ms, losses) in race.items():
        if math.isinf(time := seconds[name]):
            rows.append([name, max(losses), None, ms, f"ends at {losses[max(losses)]:.3f}"])
        else:
            cell = with_ratio(time, best_peer / time) if "Gradwire" in name else time
            rows.append([name, max(losses), steps[name], ms, cell])
    return rows


def draw_losses(_: list[list[str]]) -> None:
    from benchmarks import chart

    curves = {
        name: {steps * ms / 1000: loss for steps, loss in losses.items()}
        for name, (ms, losses) in _race().items()
    }
    chart.draw_losses(curves, _GOAL, "training.png")


def steps_to_reach(goal: float, losses: Mapping[int, float]) -> float:
    """Where straight lines between the evaluations first come down to `goal`, or infinity."""
    for (start, high), (end, low) in pairwise(losses.items()):
        if low <= goal < high:
            return start + (end - start) * (high - goal) / (high - low)
    return math.inf


def _race() -> dict[str, tuple[float, dict[int, float]]]:
    """Each method's mean step on the slow links, and its losses, which no link changes.

    Those that exchange at every step would take long there, so they only time a few steps on them.
    """
    _require_same_start(_LOSSLESS, *_LIKE_LOSSLESS)
    runs = {
        method: _whole_run(_LOSSLESS if method in _LIKE_LOSSLESS else method, length)
        for method, length in _RACERS.values()
    }
    stepwise = {method: run for method, run in runs.items() if method.period == 1}
    results = _measure(_UNLIMITED, stepwise.values())
    means = _means_ms(_SLOW, stepwise)
    for run, result in _measure(_SLOW, [r for r in runs.values() if r not in results]).items():
        results[run], means[run.method] = result, result.mean_ms
    return {
        name: (means[method], results[runs[method]].losses) for name, (method, _) in _RACERS.items()
    }


def _require_same_start(*methods: Method) -> None:
    steps = _STEPS_TO_COMPARE
    runs = [Run(method, steps, _LENGTH, evaluate_at=frozenset([steps])) for method in methods]
    losses = [result.losses[steps] for result in _measure(_UNLIMITED, runs).values()]
    if max(losses) - min(losses) > _TOLERANCE:
        raise RuntimeError(f"{methods} should train alike, but came to the losses {losses}.")


def _whole_run(method: Method, length: int, seed: int = 0) -> Run:
    """Only a run that may be drawn is evaluated on the way, at the ends of periods."""
    is_drawn = seed == 0 and (method, length) in _RACERS.values()
    periods = length // method.period
    shares = _EVALUATED_SHARES if is_drawn else [1]
    marks = frozenset(method.period * max(round(share * periods), 1) for share in shares)
    return Run(method, length, seed=seed, evaluate_at=marks)


def _means_ms(links: Links, methods: Iterable[Method]) -> dict[Method, float]:
    def timing(method: Method) -> Run:
        steps = warm_up_steps(method) + _TIMED_STEPS.get(method, _USUAL_TIMED_STEPS)
        return Run(method, steps, 10 * _LENGTH)  # The schedule's end is never reached.

    results = _measure(links, map(timing, methods))
    return {run.method: result.mean_ms for run, result in results.items()}


def _measure(links: Links, runs: Iterable[Run]) -> dict[Run, Result]:
    wanted = dict.fromkeys(runs)
    if missing := [run for run in wanted if (links, run) not in _results]:
        with team_on(links) as team:
            for run in missing:
                _results[links, run] = result = team.run(run)
                print(links, run.method, f"seed {run.seed}", result, file=sys.stderr)
    return {run: _results[links, run] for run in wanted}

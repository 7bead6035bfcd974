"""What each setting, rule and other call costs, on sizes that the step was not tuned to."""

import io
from collections.abc import Callable
from functools import partial
from itertools import count
from time import perf_counter

import numpy as np
import scipy.optimize

from benchmarks.deployment import deployed, local
from benchmarks.peers.caller import random_arrays
from benchmarks.steps import settled_mean_ms, stepping
from benchmarks.tables import Rows
from benchmarks.timing import mean_ms
from benchmarks.two_hosts import ROOT
from gradwire import Client, minimize

_SECONDS = 0.7
_PLUGIN = str(ROOT / "examples/plugins/ademamix.py")
_LAYOUTS = ["linear", "5000-tiny", "char-gpt", "resnet18"]
_SOLVER_SIZES, _EVALUATIONS = [30, 1000, 100_000, 1_000_000], 60
_SCIPY_OPTIONS = {"maxfun": _EVALUATIONS, "ftol": 0}
# The gradient never changes, so the distance that Prodigy estimates would grow without end.
_OPTIONS = {"prodigy": {"growth_rate": 1}}
_SETTINGS = {
    "none": {},
    "`dtype: float64`": {"dtype": "float64"},
    "100 `groups`": {"groups": 100},
    "`clip` by value and norm": {"clip": {"value": 2, "norm": 1}},
    "`clip.each`": {"clip": {"each": 1}},
    "`privacy`": {"clip": {"each": 1}, "privacy": {"noise_multiplier": 1, "delta": 1e-5}},
    "`schedule: cosine`": {"schedule": {"name": "cosine", "total_steps": 10**6}},
    "`accumulate: 4`": {"accumulate": 4},
    "`accumulate: 4`, `median`": {"accumulate": 4, "reduce": "median"},
    "`accumulate: 4`, `krum`": {"accumulate": 4, "reduce": "krum"},
    "`ema`": {"ema": 0.99},
    "`bounds`": {"bounds": {"*": [-100, 100]}},
    "`stop`": {"stop": {"gtol": 1e-9}},
    "`wire: bfloat16`": {"wire": "bfloat16"},
    "`wire: int8`": {"wire": "int8"},
    "`wire: int4`": {"wire": "int4"},
    "one sync worker": {"workers": {"mode": "sync", "count": 1}, "worker": "a"},
    "one async worker": {"workers": {"mode": "async"}, "worker": "a"},
}


def by_feature() -> Rows:
    rows: Rows = [["ms a step", *_LAYOUTS]]
    with deployed() as url, Client(url) as client:
        for name, settings in _SETTINGS.items():
            rows.append([name, *(_step_ms(client, layout, **settings) for layout in _LAYOUTS)])
    return rows


def by_rule() -> Rows:
    layouts = _LAYOUTS[:3]
    rows: Rows = [["ms a step", *layouts]]
    with local("memory", "--plugin", _PLUGIN) as (service, _), Client(service.url) as client:
        for rule in sorted(client.optimizers().keys() - {"lbfgs", "newton"}):
            optimizer = {"name": rule, **_OPTIONS.get(rule, {})}
            times = [_step_ms(client, each, optimizer=optimizer) for each in layouts]
            rows.append([f"`{rule}`", *times])
        (weights, bias), grads = random_arrays("linear"), random_arrays("linear")
        session, hessian = client.create([weights, bias], optimizer="newton"), np.eye(1001) + 0.1
        step = partial(session.update, [weights, bias], grads, hessian=hessian)
        rows.append(["`newton`", mean_ms(step, _SECONDS), None, None])
    return rows


def by_solver_size() -> Rows:
    rows: Rows = [["ms an evaluation", *(f"{size:,}" for size in _SOLVER_SIZES)]]
    with deployed() as url, Client(url) as client:
        ours = partial(minimize, client=client, maxiter=_EVALUATIONS)
        theirs = partial(scipy.optimize.minimize, method="L-BFGS-B", options=_SCIPY_OPTIONS)
        for name, solve in {"`lbfgs`": ours, "SciPy's L-BFGS-B, in process": theirs}.items():
            for suffix, limit in ("", None), (", with bounds", 0.5):
                rows.append([name + suffix, *(_solver_ms(solve, n, limit) for n in _SOLVER_SIZES)])
    return rows


def other_calls() -> Rows:
    columns = [_calls_ms(layout) for layout in _LAYOUTS]
    rows: Rows = [[call, *(column[call] for column in columns)] for call in columns[0]]
    with deployed() as url, Client(url) as client:
        for _ in range(10_000):
            client.create(shapes={"w": (1000,)})
        listing = ["list 10,000 sessions", mean_ms(client.sessions, _SECONDS), None, None, None]
    return [["ms a call", *_LAYOUTS], *rows, listing]


def _step_ms(client: Client, layout: str, **settings: object) -> float:
    if isinstance(groups := settings.get("groups"), int):
        names = [str(place) for place in range(len(random_arrays(layout)))]
        settings["groups"] = [{"match": names[n::groups], "lr": 1 / (n + 9)} for n in range(groups)]
    with stepping(client, layout, **settings) as step:
        return settled_mean_ms(step, client.url, layout, _SECONDS)


def _solver_ms(solve: Callable[..., object], size: int, limit: float | None) -> float:
    """The time between evaluations of an ill-conditioned bowl, apart from the bowl's own."""
    curvatures, centre = np.geomspace(1, 1e6, size), np.sin(np.arange(size))
    entered, left = [], []

    def bowl(x: np.ndarray) -> tuple[float, np.ndarray]:
        entered.append(perf_counter())
        gap = x - centre
        found = curvatures @ np.cosh(gap), curvatures * np.sinh(gap)
        left.append(perf_counter())
        return found

    solve(bowl, np.zeros(size), jac=True, bounds=limit and scipy.optimize.Bounds(-limit, limit))
    # The session is created after the first evaluation.
    return 1000 * float(np.mean(np.subtract(entered[2:], left[1:-1])))


def _calls_ms(layout: str) -> dict[str, float]:
    params, grads = random_arrays(layout), random_arrays(layout)
    with local() as (service, _), Client(service.url) as client:
        session, rates = client.create(params, optimizer="adamw"), count(1000)
        session.update(params, grads)
        file = session.checkpoint()
        calls = {
            "create, then delete": lambda: client.create(params).delete(),
            "show": session.info,
            "patch": lambda: session.patch(optimizer={"lr": 1 / next(rates)}),
            "metric": partial(session.metric, 1.0),
            "get params": session.params,
            "export": session.checkpoint,
            "import, then delete": lambda: client.restore(io.BytesIO(file)).delete(),
            "fork, then delete": lambda: session.fork().delete(),
        }
        times = {name: mean_ms(call, _SECONDS) for name, call in calls.items()}
        service.restart()
        began = perf_counter()
        session.update(params, grads)
        return times | {"first step after a start": 1000 * (perf_counter() - began)}

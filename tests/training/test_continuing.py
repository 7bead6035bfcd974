"""After a kill, an export and import, or a fork, every rule and schedule goes on unchanged."""

import copy
from collections import defaultdict

import numpy as np
import pytest
from safetensors.numpy import load

from gradwire import Client
from tests.optim.engine import gradients, random_tensors
from tests.optim.settings import RULE_SETTINGS, SCHEDULE_SETTINGS
from tests.support.redis_servers import RedisServer
from tests.support.service import Service

pytestmark = pytest.mark.slow

SHAPES = {"matrix": (5, 4), "vector": (19,), "scalar": ()}
# The cut falls inside a probe of the hunt, a window of plateau's and a window of accumulation.
BEFORE, AFTER = range(7), range(7, 18)
ADAM = {"name": "adam", "lr": 0.05}
MIXED = [{"match": ["matrix"], "name": "muon"}, {"match": ["scalar"], "average": True}]
CASES = {
    **{f"{one['name']}-{n}": {"optimizer": one} for n, one in enumerate(RULE_SETTINGS)},
    **{one["name"]: {"optimizer": ADAM, "schedule": one} for one in SCHEDULE_SETTINGS},
    "metric": {"optimizer": ADAM, "schedule": {"name": "plateau", "mode": "max", "patience": 2}},
    "accumulate": {"optimizer": ADAM, "accumulate": 3, "clip": {"value": 2, "norm": 3}},
    "newton-accumulate": {"optimizer": "newton", "accumulate": 3},
    "hunt-accumulate": {"optimizer": ADAM, "accumulate": 2, "schedule": SCHEDULE_SETTINGS[-1]},
    "ema": {"optimizer": ADAM, "ema": 0.8, "groups": MIXED},
}
RUNS = [(case, dtype) for case in CASES for dtype in ("float32", "float64")]


def train(session, params, steps):
    """Steps on a noisy bowl, with tensors sometimes absent. Returns all that the caller saw."""
    needs_hessian = session.settings["optimizer"]["name"] == "newton"
    noises, seen = list(gradients(steps.stop, session.layout.dtype, SHAPES)), []
    for step in steps:
        grads = {name: params[name] + noise for name, noise in noises[step].items()}
        loss = sum(float(np.sum(values**2)) for values in params.values())
        hessian = np.eye(session.layout.size) + 0.1 * step if needs_hessian else None
        reply = session.update(params, grads, loss=loss, weight=1 + step % 3, hessian=hessian)
        seen.append((reply, bits(params)))
        if session.settings["schedule"]["name"] == "plateau":
            seen.append(session.metric(loss))
    return seen


def finish(session, params):
    return {
        "steps": train(session, params, AFTER),
        "eval": bits(session.params(view="eval")),
        "state": bits(load(session.checkpoint())),
        "history": [point | {"time": None} for point in session.history()],
    }


def bits(tensors):
    return {name: values.tobytes() for name, values in tensors.items()}


def attached(session):
    """A session and its parameters, as a new caller has them."""
    return session, session.params()


@pytest.fixture(scope="module")
def endings():
    """How each run ends, by what interrupted it. All share the one kill."""
    endings, paused = defaultdict(dict), {}
    with RedisServer() as redis, Service(redis=redis.url) as service, Client(service.url) as client:
        for run in RUNS:
            case, dtype = run
            start = random_tensors(np.random.default_rng(0), dtype, SHAPES)
            calm, params = client.create(start, **CASES[case]), copy.deepcopy(start)
            train(calm, params, BEFORE)
            endings[run]["calm"] = finish(calm, params)

            session, params = client.create(start, **CASES[case]), start
            train(session, params, BEFORE)
            endings[run]["fork"] = finish(*attached(session.fork()))
            paused[run] = session, params, session.checkpoint()
        service.restart()
        for run, (session, params, checkpoint) in paused.items():
            endings[run]["kill"] = finish(session, params)
            endings[run]["import"] = finish(*attached(client.restore(checkpoint)))
    return endings


@pytest.mark.parametrize(("case", "dtype"), RUNS)
@pytest.mark.parametrize("interruption", ["kill", "import", "fork"])
def test_a_run_continues_on_the_same_bits(endings, interruption, case, dtype):
    assert endings[case, dtype][interruption] == endings[case, dtype]["calm"]


@pytest.mark.parametrize("case", [c for c in CASES if "schedule" in CASES[c] and c != "constant"])
def test_each_schedule_still_had_changes_to_make(endings, case):
    history = endings[case, "float32"]["calm"]["history"]
    assert len({point["lr"] for point in history if point["step"] > AFTER.start} - {None}) > 1

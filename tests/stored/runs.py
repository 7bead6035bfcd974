"""The runs that the fixtures hold. Each release or format has a folder, which never changes."""

import math
from contextlib import suppress
from pathlib import Path

import numpy as np

from gradwire import Client, Rows, WorkersMissing
from gradwire.protocol.layout import Layout

STORED_STEPS, LATER_STEPS = 5, 3
SHAPES = {"matrix": (4, 3), "bias": (3,)}
RULES = [
    *("adadelta", "adafactor", "adagrad", "adam", "adamax", "adamw", "asgd", "lamb", "lion"),
    *("momentum", "muon", "nadam", "nesterov", "newton", "radam", "rmsprop", "rprop"),
    *("schedule_free_adamw", "sgd", "yogi"),
]
SYNC = {"mode": "sync", "count": 2, "timeout_seconds": 0.2}

FORMAT_1 = {
    **{
        f"{rule}-{dtype}": {"optimizer": {"name": rule, "weight_decay": 0.1}, "dtype": dtype}
        for rule in RULES
        for dtype in ("float32", "float64")
    },
    "window": {"accumulate": 3, "ema": 0.5, "clip": {"norm": 0.5}},
    "groups": {"groups": [{"match": ["bias"], "average": True}], "schedule": "plateau"},
    "hunt": {"optimizer": "sgd", "schedule": {"name": "hunt", "probe_steps": 7}},
    "bfloat16": {"wire": "bfloat16"},
    "int8": {"wire": "int8"},
    "rows": {},
    "chunks": {"optimizer": "sgd", "dtype": "float32"},
    "sync": {"workers": SYNC},
    "async": {"workers": {"mode": "async", "staleness_scaling": "inverse"}, "accumulate": 2},
}
FEDERATED_RULES = ["fedadagrad", "fedadam", "fedyogi"]
NEW_RULES = [*FEDERATED_RULES, "delayed_nesterov", "lbfgs", "prodigy", "soap"]
TRIMMED = {"name": "trimmed_mean", "fraction": 0.25}
FORMAT_2 = {
    **{rule: {"optimizer": rule} for rule in FEDERATED_RULES},
    "trimmed-window": {"reduce": TRIMMED, "accumulate": 7, "wire": "int8"},
    "trimmed-updates": {"reduce": TRIMMED, "accumulate": 4},
}
FORMAT_2_WIRES = {
    "delayed_nesterov": {"optimizer": {"name": "delayed_nesterov", "period": 3}},
    "int4": {"wire": "int4", "dtype": "float32"},
    "low_rank": {"wire": {"name": "low_rank", "rank": 1}},
    "top_k": {"wire": {"up": {"name": "top_k", "fraction": 0.3}, "down": "int8"}},
    "down-only": {"wire": {"down": "int4"}},
    "exact": {"wire": "int8", "groups": [{"match": ["bias"], "average": True}]},
}
BOUNDS = {"matrix": [-1, None], "b*": [-1, 1]}
FORMAT_2_SOLVERS = {
    "lbfgs": {"optimizer": "lbfgs", "bounds": BOUNDS, "stop": {"gtol": 1e-9}},
    "lbfgs-float32": {"optimizer": "lbfgs", "dtype": "float32"},
    "newton-trust": {"optimizer": "newton", "bounds": BOUNDS},
    "bounded": {"optimizer": {"name": "adam", "lr": 0.5}, "bounds": BOUNDS, "stop": {"ftol": 1e-9}},
    "done": {"stop": {"max_steps": 4}},
}
# A basis for the matrix's 4 rows would be partly arbitrary, as a gradient has rank 3.
SOAP = {"name": "soap", "lr": 0.1, "precondition_frequency": 3, "max_precondition_dim": 3}
FORMAT_2_NUMPY_RULES = {
    f"{rule['name']}-{dtype}": {"optimizer": rule, "dtype": dtype}
    for rule in (SOAP, {"name": "prodigy", "d0": 0.01, "weight_decay": 0.1})
    for dtype in ("float32", "float64")
}
FORMAT_2_LAB = {
    "median": {"reduce": "median", "accumulate": 4, "clip": {"each": 1}},
    "krum": {"reduce": {"name": "krum", "select": 2}, "accumulate": 3},
    "population": {"workers": {"mode": "population", "count": 3}},
    "private": {
        "clip": {"each": 1},
        "privacy": {"noise_multiplier": 1e-6, "delta": 1e-5},
        "optimizer": {"name": "sgd", "lr": 0.1},
    },
    "ademamix": {"optimizer": "ademamix"},
    "whiten": {"optimizer": "whiten", "schedule": "inverse_root", "reduce": "sign_vote"},
}
FORMAT_2_HISTORY = {
    "labelled": {"tags": {"seed": 1}, "schedule": {"name": "plateau", "metric": "error"}},
    "long": {"tags": ["folded"]},
}
FORMAT_2_SHARDS = {
    "shards-window": {"shards": 3, "accumulate": 3, "ema": 0.5, "clip": {"norm": 0.5}},
    "shards-int8": {"shards": 4, "wire": "int8", "dtype": "float32"},
    "shards-rows": {"shards": 3},
    "shards-sync": {"shards": 2, "workers": SYNC},
    "shards-adafactor": {"shards": 2, "optimizer": "adafactor"},
}
LONG_LOSSES = np.arange(5000.0) % 97
PLUGIN = ("--plugin", str(Path(__file__).parent / "plugin.py"))
"""That file is part of the fixtures, and never changes."""
RUNS_IN = {
    "0.1.0": FORMAT_1,
    "format-2": FORMAT_2,
    "format-2-wires": FORMAT_2_WIRES,
    "format-2-solvers": FORMAT_2_SOLVERS,
    "format-2-numpy-rules": FORMAT_2_NUMPY_RULES,
    "format-2-lab": FORMAT_2_LAB,
    "format-2-history": FORMAT_2_HISTORY,
    "format-2-shards": FORMAT_2_SHARDS,
}
RUNS = {run: settings for runs in RUNS_IN.values() for run, settings in runs.items()}
RUNS_IN["0.2.0"] = {
    run: RUNS[run]
    for run in (
        *("adam-float64", "groups", "chunks", "sync", "async", "population", "fedadam", "int4"),
        *("lbfgs", "private", "ademamix", "labelled", "long", "shards-window", "shards-int8"),
    )
}
WITH_A_TEAM = {"0.2.0"}
"""These also hold the sessions of team.py, and a backup."""
SYNC_RUNS = {"sync", "shards-sync"}
USES_BLAS = ("muon", "newton", "low_rank", "lbfgs", "soap", "whiten")


def values(run, seed):
    """Made by whole-number arithmetic, so that no library's generator can change them."""
    layout = Layout({"matrix": (8200, 1)} if run == "chunks" else SHAPES, "float64")
    flat = ((np.arange(layout.size) + 3) ** 2 * (2 * seed + 7) % 61 - 30) / 32
    return layout.split(flat.astype(RUNS[run].get("dtype", "float64")))


def send(client, run, step, worker=None, id=None):
    """One gradient, from a caller that remembers nothing."""
    session, params = client.session(id or run, worker=worker), values(run, 0)
    grads = values(run, step + 20 * (worker == "b"))
    if run in ("rows", "shards-rows"):
        grads = {"matrix": Rows(np.array([step % 4]), grads["matrix"][:1])}
    hessian = 2 * np.eye(15) + 0.125 if run.startswith("newton") else None
    session.load(params)
    session.update(params, grads, loss=1 / (step + 1), hessian=hessian)


def evaluate(client, run, id=None):
    """One step on a smooth bowl, since a solver needs losses that fit their gradients."""
    session, centre = client.session(id or run), values(run, 5)
    session.load(params := values(run, 0))
    gaps = {name: 1.5 * centre[name] - params[name] for name in params}
    squares = np.concatenate([gap.ravel() for gap in gaps.values()]).astype(float) ** 2
    grads = {name: -gap - gap * gap * gap for name, gap in gaps.items()}
    hessian = np.diag(1 + 3 * squares) if run.startswith("newton") else None
    loss = math.fsum(squares / 2 + squares * squares / 4)
    session.update(params, grads, loss=loss, hessian=hessian)


def advance(url, run, steps, id=None):
    with Client(url, patience=0, first_patience=0) as client:
        for step in steps:
            if run in FORMAT_2_SOLVERS:
                evaluate(client, run, id)
            elif run == "population":
                client.session(id or run, worker=f"phone-{step}").send(values(run, step))
            elif run in SYNC_RUNS:
                start_round(client, run, step, id)
                send(client, run, step, "b", id)
            else:
                send(client, run, step, "ab"[step % 2] if run == "async" else None, id)


def start_round(client, run, step, id=None):
    with suppress(WorkersMissing):
        send(client, run, step, "a", id)

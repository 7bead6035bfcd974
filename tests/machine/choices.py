"""The settings that the random walks choose from."""

from gradwire.protocol.wire import Wire

TIMEOUT = 10
SOLVERS = [{"name": "newton", "lr": 1}, {"name": "lbfgs", "lr": 1}]
PRIVATE = [{"noise_multiplier": 0.5, "delta": 1e-5}, {"noise_multiplier": 2, "delta": 1e-5}]
PRIVATE += [{"noise_multiplier": 2, "delta": 1e-3}]
FIT_FOR_SOLVERS = {
    "schedule": {"name": "constant", "warmup_steps": 0},
    "groups": [],
    "clip": None,
    "privacy": None,
    "ema": None,
    "wire": None,
}
CHOICES = {
    "optimizer": [
        {"name": "sgd", "lr": 0.05, "momentum": 0.9},
        {"name": "sgd", "lr": 0.02, "momentum": 0.5},
        {"name": "adamw", "lr": 0.03, "betas": [0.8, 0.9], "eps": 0.1, "weight_decay": 0.2},
        {"name": "adagrad", "lr": 0.1, "eps": 0.1},
        {"name": "heavy", "lr": 0.04, "momentum": 0.7},
        {"name": "heavy_in_numpy", "lr": 0.04, "momentum": 0.7},
        {"name": "prodigy", "lr": 0.5, "betas": [0.8, 0.9], "eps": 0.1, "d0": 0.05},
        {"name": "soap", "lr": 0.03, "betas": [0.8, 0.9], "eps": 0.1, "weight_decay": 0.2}
        | {"precondition_frequency": 2, "max_precondition_dim": 2},
        {"name": "newton", "lr": 0.5},
        *SOLVERS,
    ],
    "schedule": [
        FIT_FOR_SOLVERS["schedule"],
        {"name": "constant", "warmup_steps": 3},
        {"name": "sawtooth"},
        {"name": "cosine", "total_steps": 40},
        {"name": "plateau", "patience": 0, "factor": 0.9, "every": None, "metric": None},
        {"name": "plateau", "patience": 0, "factor": 0.9, "every": None, "metric": "error"},
        {"name": "plateau", "patience": 0, "factor": 0.9, "every": 2, "metric": None},
        {"name": "hunt", "probe_steps": 4, "max_probes": 3},
    ],
    "groups": [
        [],
        [{"match": ["buffer"], "average": True}],
        [
            {"match": ["bias"], "lr": 0.003},
            {"match": ["table"], "name": "adagrad", "lr": 0.2, "eps": 0.3},
        ],
    ],
    "clip": [
        None,
        None,
        {"each": None, "value": 1, "norm": 2},
        {"each": 3, "value": 1, "norm": 2},
        {"each": 2, "value": None, "norm": None},
    ],
    "privacy": [*[None] * 10, *PRIVATE],
    "accumulate": [1, 1, 2, 3],
    "reduce": [
        *["mean", "sum"] * 3,
        {"name": "trimmed_mean", "fraction": 0.3},
        {"name": "median"},
        {"name": "midrange"},
        {"name": "krum", "hostile": 0, "select": 2},
    ],
    "ema": [None, 0.9],
    "tags": [["a"], ["b", "c"]],
    "bounds": [
        None,
        {"table": [-0.5, [0.25, None]], "b*": [[-1], 0.75]},
        {"table": [[-1, None] * 4, 1], "b*": [None, 1.5]},
    ],
    "stop": [None, None, None, None, None, {"max_steps": 8}, {"max_steps": 25}],
}
STALE = {"max_staleness": 3, "staleness_scaling": "inverse"}
WORKERS = [
    None,
    {"mode": "sync", "count": 2},
    {"mode": "sync", "count": 3, "quorum": 2, "grace_seconds": 2},
    {"mode": "async"},
    {"mode": "async", **STALE},
    {"mode": "ssp", "count": 3, "max_lead": 2, **STALE},
    {"mode": "population", "count": 2, "grace_seconds": 2},
    {"mode": "population", "count": 4, "quorum": 2, "grace_seconds": 0.15},
]
WIRES = [
    *(None, None, None, "bfloat16", "int8", "int4"),
    {"name": "top_k", "fraction": 0.25},
    {"up": "int4", "down": {"name": "low_rank", "rank": 1}},
    {"up": None, "down": "int8"},
    {"up": "int8", "down": None},
]
_FOR_SOLVERS = {key: [value] for key, value in FIT_FOR_SOLVERS.items()}
_FOR_SOLVERS |= {"optimizer": SOLVERS, "workers": WORKERS[:2], "stop": [None, {"max_steps": 8}]}
_FOR_PREVIEWS = {"optimizer": CHOICES["optimizer"][:5], "reduce": ["mean", "sum"]}
_FOR_PREVIEWS |= {"accumulate": [1], "stop": [None], "workers": WORKERS[:4]}
_FOR_PREVIEWS |= {"clip": CHOICES["clip"][:3]}
_FOR_ROUNDS = _FOR_PREVIEWS | {"workers": [WORKERS[1]], "clip": [None], "wire": [None, "int8"]}
_FOR_PRIVACY = {"privacy": PRIVATE, "clip": CHOICES["clip"][3:], "stop": [None]}
LEANINGS = [{}, {}, _FOR_PREVIEWS, _FOR_SOLVERS, {}, _FOR_PRIVACY, _FOR_ROUNDS]
"""Narrower choices, in turn. Chance alone would seldom suit a solver, previews or privacy."""


def can_solve(settings):
    workers = settings["workers"]
    return (
        settings["optimizer"] in SOLVERS
        and all(settings[key] == value for key, value in FIT_FOR_SOLVERS.items())
        and not isinstance(settings["reduce"], dict)
        and (not workers or (workers["mode"] == "sync" and "quorum" not in workers))
    )


def refusal(settings):
    """A pattern for the message that these settings must be refused with, if they cannot work."""
    name, workers, reduce = settings["optimizer"]["name"], settings["workers"], settings["reduce"]
    gives_deltas = not workers or workers["mode"] in ("sync", "population")
    is_one_loss = not workers or workers["mode"] == "sync"
    gradients = settings["accumulate"] * (workers["count"] if workers and gives_deltas else 1)
    refusals = {
        "reduce": name == "newton" and isinstance(reduce, dict),
        "krum": isinstance(reduce, dict) and reduce["name"] == "krum" and gradients < 3,
        "privacy": settings["privacy"] and not _can_be_private(settings),
        "lbfgs": name == "lbfgs" and not can_solve(settings),
        "stop": settings["stop"] and (settings["wire"] or not is_one_loss),
        "bounds": settings["bounds"] and gives_deltas and Wire.read(settings["wire"]).down,
    }
    return "|".join(word for word, is_met in refusals.items() if is_met)


def _can_be_private(settings):
    schedule = settings["schedule"]
    return (settings["clip"] or {}).get("each") and not (
        isinstance(settings["reduce"], dict)
        or any("average" in group for group in settings["groups"])
        or settings["optimizer"]["name"] == "newton"
        or settings["stop"]
        or schedule["name"] == "hunt"
        or schedule.get("every")
    )


def breaks_promise(old, new):
    """Whether settings may not follow others, because of what `privacy` has promised."""
    return old["privacy"] and old["privacy"]["delta"] != (new["privacy"] or {}).get("delta")

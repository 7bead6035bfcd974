"""A random walk that does the same to a sharded session and to one without shards.

To try more seeds: python -m tests.shards.walk FIRST LAST [sqlite]
"""

import math
import random
import sys
import traceback
from collections import Counter
from contextlib import ExitStack

import numpy as np
import pytest

from tests.service.calls import Rows, bits, random_tensors
from tests.shards.sides import CLIENTS, Side, contents, outcome
from tests.support.redis_servers import RedisServer
from tests.support.service import Service

MODELS = [
    {"table": (3, 2), "bias": (3,), "buffer": (), "none": (0, 4), "last": (2,)},
    {"bias": (7,), "table": (31, 17), "none": (0,), "buffer": (5,), "scale": (), "last": (9, 3, 5)},
    {"table": (301, 23), "buffer": (300,), "bias": (1031,), "last": (40, 77)},
    {"buffer": (3,), "table": (1, 20011), "bias": (257,), "none": (5, 0)},
    {"table": (64, 64), "bias": (256,), "buffer": (512,), "last": (32, 64)},
    {"bias": (129,), "table": (4099, 61), "buffer": (77,), "last": (7, 9001)},
]
CHOICES = {
    "optimizer": [
        *[{"name": "sgd", "lr": 0.05, "momentum": 0.9}] * 3,
        *[{"name": "adamw", "lr": 0.03, "weight_decay": 0.2}] * 4,
        {"name": "schedule_free_adamw", "lr": 0.03},
        {"name": "muon", "lr": 0.02},
        {"name": "adafactor", "lr": 0.02},
        {"name": "soap", "lr": 0.03, "precondition_frequency": 2, "max_precondition_dim": 40},
    ],
    "schedule": [
        *[{"name": "constant"}] * 2,
        {"name": "cosine", "total_steps": 40},
        {"name": "plateau", "patience": 0, "factor": 0.9},
        {"name": "hunt", "probe_steps": 3, "max_probes": 3},
    ],
    "groups": [
        [],
        [{"match": ["buffer"], "average": True}],
        [{"match": ["bias"], "lr": 0.003}, {"match": ["table"], "name": "adamw", "lr": 0.2}],
    ],
    "clip": [*[None] * 3, {"norm": 1e4}, {"value": 1, "norm": 2}, {"each": 3, "norm": 2}],
    "accumulate": [1, 1, 1, 1, 2, 3],
    "reduce": [*["mean", "sum"] * 3, {"name": "trimmed_mean", "fraction": 0.3}, "median"],
    "ema": [None, 0.9],
    "bounds": [*[None] * 4, {"table": [-6, 6], "b*": [None, 6]}],
}
WORKERS = [
    *[None, {"mode": "sync", "count": 2}] * 2,
    {"mode": "sync", "count": 3, "quorum": 2, "grace_seconds": 0},
    {"mode": "async"},
    {"mode": "async", "max_staleness": 2, "staleness_scaling": "inverse"},
    {"mode": "ssp", "count": 3, "max_lead": 1000},
    {"mode": "population", "count": 3},
]
WIRES = [
    *(None, None, None, "bfloat16", "int8", "int8", "int4"),
    {"name": "top_k", "fraction": 0.25},
    {"up": "int4", "down": {"name": "low_rank", "rank": 1}},
    {"up": None, "down": "int8"},
    {"up": "int8", "down": None},
]
TAKE_ROWS = "sgd", "adamw", "schedule_free_adamw"
ACTIONS = {"step": 16, "bad_step": 1, "patch": 2, "metric": 1, "put_params": 1, "look": 2}
ACTIONS |= {"restore_over": 1, "fork": 1, "import_": 1, "load": 1}


class Walk:
    def __init__(self, sides, seed):
        self.sides, self.random, self.log, self.seen = sides, random.Random(seed), [], Counter()
        self.shapes = self.random.choices(MODELS, [3, 4, 4, 2, 2, 1])[0]
        self.dtype = self.random.choice(["float32", "float64"])

    def run(self, length):
        self.create()
        for action in self.random.choices(list(ACTIONS), list(ACTIONS.values()), k=length):
            self.log.append(action)
            getattr(self, action)()
        self.look()
        self.compare_histories()

    def both(self, action):
        """The sharded side goes first, since it alone may refuse a change."""
        first = outcome(action, self.sides[0])
        if _is_refusal(first) and "this session's shards have cut it" in first[2]:
            return first
        if difference := _difference(first, outcome(action, self.sides[1])):
            raise AssertionError(difference)
        self.seen[self.log[-1], _is_refusal(first)] += 1
        return first

    def create(self):
        choose, params = self.random.choice, self.tensors()
        while not self.sides[0].session:
            settings = {key: choose(values) for key, values in CHOICES.items()}
            settings |= {"workers": choose(WORKERS), "wire": choose(WIRES)}
            self.log += [(self.shapes, self.dtype, settings), "create"]
            self.workers = settings["workers"] or {}
            self.move(lambda s, n, own=settings: s.client().create(params, shards=n, **own))
        self.saved = [side.session.checkpoint() for side in self.sides]

    def move(self, make):
        """On to the sessions that `make` gives for a side and a number of shards."""
        names = "abc"[: self.workers.get("count", 3)] if self.workers else [None]
        kinds = {name: self.random.choice([*CLIENTS, "parts", "plain", "plain"]) for name in names}
        shards = self.random.randint(2 - bool(self.sides[0].session), 7)
        self.log.insert(-1, (shards, kinds))
        self.both(lambda s: s.move_to(make(s, shards if s is self.sides[0] else 1), kinds))

    def step(self):
        workers, mode = list(self.sides[0].callers), self.workers.get("mode")
        self.random.shuffle(workers)
        count = self.workers.get("quorum", len(workers)) if mode == "sync" else 1
        waits = mode not in ("async", "population") or self.random.random() < 0.6
        if mode == "population" and waits:
            count = len(workers)
            self.both(lambda side: side.session.close_round(side.session.info()["step"]))
        if count > 1 and (mode == "population" or "quorum" in self.workers):
            self.load(workers[:count])  # Or those that are up to date would wait for the others.
        styles = ["dense"] * 4 + ["skips"]
        # If one of a round's gradients were refused, the others would wait for it.
        if count == 1 or self.sides[0].session.info()["optimizer"]["name"] in TAKE_ROWS:
            styles += ["sparse", "mixed"]
        style = self.random.choice(styles)
        steps = [(w, self.arguments(style, waits)) for w in workers[:count]]
        self.log.insert(-1, [(w, style, list(each[0]), each[1]) for w, each in steps])
        self.both(lambda side: side.at_once(steps))
        if "quorum" in self.workers and self.random.random() < 0.3:
            late = self.arguments(style, waits)
            self.both(lambda side: side.callers[workers[-1]].step(*late))

    def bad_step(self):
        self.load()
        worker = self.random.choice(list(self.sides[0].callers))
        grads, fields, seed = self.arguments("dense", self.workers.get("mode") != "population")
        if self.sides[0].session.info()["schedule"]["name"] != "hunt":  # It would take the step.
            for name in self.random.sample([name for name in grads if grads[name].size], 2):
                grads[name].flat[self.random.randrange(grads[name].size)] = math.inf
            self.both(lambda side: side.callers[worker].step(grads, fields, seed))

    def load(self, workers=None):
        self.both(lambda side: [side.callers[w].load() for w in workers or side.callers])

    def patch(self):
        key = self.random.choice(list(CHOICES))
        change = {key: self.random.choice(CHOICES[key])}
        self.log.insert(-1, change)
        self.both(lambda side: side.session.patch(**change)["lr"])

    def metric(self):
        value = self.random.random()
        self.both(lambda side: side.session.metric(value))

    def put_params(self):
        params = self.tensors()
        self.both(lambda side: side.session.set_params(params))
        if self.workers or self.random.random() < 0.5:
            self.load()

    def look(self):
        for view in (None, "eval", "best"):
            self.both(lambda side, view=view: bits(side.session.params(view)))
        self.both(lambda side: bits(side.plain().params()))
        self.both(lambda side: contents(side.plain().checkpoint()))
        if self.random.random() < 0.5:
            self.saved = [side.session.checkpoint() for side in self.sides]

    def restore_over(self):
        file = self.random.choice(self.saved)
        self.both(lambda side: side.session.restore(file))
        self.load()

    def fork(self):
        key = self.random.choice([*CHOICES, "wire", "wire"])
        change = {key: self.random.choice(CHOICES.get(key, WIRES))}
        self.log.insert(-1, change)
        self.move(lambda side, shards: side.session.fork(shards=shards, **change))

    def import_(self):
        self.move(lambda side, n: side.client().restore(side.plain().checkpoint(), shards=n))

    def compare_histories(self):
        histories = [side.session.history() for side in self.sides]
        for ours, theirs in zip(*histories, strict=True):
            assert (ours["update_norm"] or 0) == pytest.approx(theirs["update_norm"] or 0, rel=1e-5)
            for key in ("step", "loss", "lr", "grad_norm", "metric"):
                assert ours[key] == theirs[key], key

    def tensors(self, scale=1.0):
        return random_tensors(self.shapes, self.dtype, self.random.getrandbits(32), scale)

    def arguments(self, style, waits):
        choose, grads = self.random.choice, self.tensors(self.random.choice([1e-3, 1, 1]))
        style = choose(["dense", "skips", "sparse"]) if style == "mixed" else style
        if style != "dense":
            grads = {name: grads[name] for name in grads if self.random.random() < 0.7} or grads
        for name in ("table", "bias", "last") if style == "sparse" else ():
            if name in grads and self.random.random() < 0.7:
                count = len(grads[name])
                rows = self.random.choices(range(count), k=choose([0, 1, 3, count // 2]))
                grads[name] = Rows(np.array(rows, np.int64), grads[name][rows])
        fields = {"loss": self.random.random(), "weight": choose([1, 1, 1, 3])}
        return grads, fields | ({} if waits else {"wait": False}), self.random.random()


def _is_refusal(result):
    return isinstance(result, tuple) and result[:1] == ("refused",)


def _difference(ours, theirs, path=""):
    if ours == theirs:
        return None
    if isinstance(ours, dict) and isinstance(theirs, dict) and ours.keys() == theirs.keys():
        pairs = [(key, ours[key], theirs[key]) for key in ours]
    elif isinstance(ours, list | tuple) and type(ours) is type(theirs) and len(ours) == len(theirs):
        pairs = zip(getattr(ours, "_fields", range(len(ours))), ours, theirs, strict=True)
    else:
        return f"At {path}, with shards: {ours!r:.400}\nWithout: {theirs!r:.400}"
    return next(filter(None, (_difference(a, b, f"{path}/{key}") for key, a, b in pairs)))


def walk(urls, seed, length=25):
    """Returns how often each action was compared, by its name and whether it was refused."""
    with Side(urls, seed) as sharded, Side(urls, seed) as plain:
        own = Walk([sharded, plain], seed)
        try:
            own.run(length)
        except Exception as error:
            error.add_note("\n".join(map(str, [f"Seed {seed}:", *own.log])))
            raise
    return own.seen


def main(first, last, store="redis"):
    with ExitStack() as stack:
        if store == "redis":
            redis = stack.enter_context(RedisServer())
            replicas = [stack.enter_context(Service(redis=redis.url)) for _ in range(3)]
        else:
            replicas = [stack.enter_context(Service())]
            replicas.append(stack.enter_context(Service(data=replicas[0].folder / "data")))
        seen = Counter()
        for seed in range(int(first), int(last) + 1):
            try:
                seen += walk([each.url for each in replicas], seed)
                print("Passed", seed, flush=True)
            except Exception:
                print(traceback.format_exc(limit=-4), flush=True)
        print(seen, *(each.log for each in replicas if "Traceback" in each.log), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])

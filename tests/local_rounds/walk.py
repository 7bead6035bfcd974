"""Random calls on a `LocalRounds`, beside a plain account of what they should come to."""

import uuid
from collections import Counter
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import pytest

from gradwire import Conflict, LocalRounds, Unavailable
from tests.client.ctrl_c import CtrlC
from tests.client.models import bits
from tests.local_rounds.models import InArrays, InModule, through_pickle, through_torch
from tests.local_rounds.outer import METHODS, Outer
from tests.support.proxy import cut_reply, drop_reply, drop_request, relay

TEAMS = [None, None, {"mode": "async"}, {"mode": "sync", "count": 1}]
TYPES = {"float32": ["float32", "bfloat16", "float16"], "float64": ["float64", "float32"]}
MOVES = {
    "train": 6,
    "sync": 6,
    "pull": 1,
    "save": 2,
    "load": 1,
    "restart": 2,
    "restore": 2,
    "rebind": 2,
    "convert": 1,
    "freeze": 1,
    "set_params": 0.5,
    "another_worker": 2,
}


def cast(tensors, dtype):
    return {name: np.asarray(array).astype(dtype) for name, array in tensors.items()}


@dataclass
class Expected:
    outer: Outer
    local: dict
    start: dict = None
    began_as: np.dtype = None
    """The model's float type when the round began."""
    is_replaced: bool = False
    """Whether the session's weights were set or restored since then."""
    is_void: bool = False

    def begin_round(self, dtype):
        self.start, self.local, self.began_as = dict(self.outer.x), cast(self.outer.x, dtype), dtype
        self.is_replaced = self.is_void = False

    @property
    def is_current(self):
        return bits(cast(self.start, self.began_as)) == bits(cast(self.outer.x, self.began_as))


class Walk:
    moves = MOVES

    def __init__(self, seed, client, proxied, proxy):
        self.rng = np.random.default_rng(seed)
        self.client, self.proxied, self.proxy = client, proxied, proxy
        self.method, self.team = self.pick(METHODS), self.pick(TEAMS)
        self.period, self.arguments = None, {"shards": 3 if seed % 3 == 0 else 1}
        if seed % 4 == 3:
            self.method, self.team, self.period = "diloco", {"mode": "async"}, self.pick([2, 3])
            self.arguments["optimizer"] = {"period": self.period}
        self.kind, self.dtype = self.pick([InArrays, InModule]), self.pick([*TYPES, "float32"])
        self.id = uuid.uuid4().hex if self.team or self.rng.random() < 0.7 else None
        self.counts, self.log = Counter(), []
        self.saved, self.files = [], []
        self.is_uploaded = True
        """False while the run that is to go on has yet to replace the session's."""
        self.begin()

    def begin(self):
        self.open(self.new_model(), None)
        self.start_over()

    @property
    def outer(self):
        return self.expected.outer

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def move(self):
        chances = np.array(list(self.moves.values()))
        name = str(self.rng.choice(list(self.moves), p=chances / chances.sum()))
        self.log.append(name)
        if getattr(self, name)() is not False:
            self.counts[name] += 1
        self.check()

    def check(self):
        assert bits(self.held.read()) == bits(self.expected.local)
        if self.is_uploaded and self.rng.random() < 0.3:
            assert bits(self.service().params()) == bits(self.expected.outer.x)
            assert self.rounds.catch_up() == self.expected.outer.rounds

    def service(self):
        return self.client.session(self.rounds.session.id)

    def new_model(self):
        held = self.kind("float64" if self.dtype == "float64" else self.pick(TYPES["float32"]))
        values = {name: self.rng.normal(size=array.shape) for name, array in held.read().items()}
        held.write(cast(values, held.dtype), self.rng)
        return held

    def open(self, held, resume):
        team = {"workers": self.team, "worker": "a"} if self.team else {}
        self.held = held
        self.rounds = LocalRounds(
            self.proxied,
            held.model,
            self.method,
            id=self.id,
            resume=resume,
            **team,
            **self.arguments,
        )

    def start_over(self):
        self.expected = Expected(self.new_outer(), {})
        self.expected.begin_round(self.held.dtype)

    def new_outer(self):
        return Outer(self.method, cast(self.held.read(), self.dtype), period=self.period)

    def attempts(self, call):
        """Yields after each attempt that is cut short, and ends once one returns."""
        self.wait_for_thread()
        for _ in range(self.pick([0, 0, 1, 1, 2])):
            fault = self.pick([drop_reply, drop_request, cut_reply, None, None, None])
            if fault:
                spared = [relay] * self.pick([0, 0, 0, 1, 2])
                self.proxy.choose = lambda exchange, fault=fault, spared=spared: (
                    relay if "/roll" in exchange.path else spared.pop() if spared else fault
                )
            places = self.pick([30, 250, 250, 2500])
            try:
                with nullcontext() if fault else CtrlC(self.rng.integers(places)) as ctrl_c:
                    self.result = call()
                self.wait_for_thread()
                return
            except (KeyboardInterrupt, Unavailable):
                self.counts["lost replies and requests" if fault else "interrupts"] += 1
                self.log.append(fault.__name__ if fault else ctrl_c.pressed)
            finally:
                self.proxy.choose = lambda _: relay
            if not fault:
                self.wait_for_thread()
            yield
        self.result = call()

    def wait_for_thread(self):
        """So that a seed decides which exchanges a fault strikes. A position waits to be read."""
        assert self.rounds.session.next_step >= 0

    def insist(self, call):
        for _ in self.attempts(call):
            pass

    def train(self):
        local = self.expected.local
        for name in local:
            if name not in self.held.frozen and self.rng.random() < 0.8:
                step = self.rng.normal(0, 0.1, local[name].shape)
                local[name] = np.asarray(local[name].astype(float) + step).astype(self.held.dtype)
        self.held.write(local, self.rng)

    def sync(self):
        expected, outer = self.expected, self.expected.outer
        has_moved = bits(expected.start) != bits(outer.x)
        counts = not (expected.is_void or (expected.is_replaced and has_moved))
        # A resume keeps a round only if the session is still at its start.
        may_restart = not has_moved or not (counts or expected.is_current)
        changes, first = self.changes(), self.rounds
        for _ in self.attempts(lambda: self.rounds.sync(weight=3)):
            if may_restart and self.rng.random() < 0.2:
                self.log.append("restart within the sync")
                self.counts["restarts within a sync"] += 1
                self.restart_from(self.held.read(), self.state(), self.held.dtype.name)
        self.counts["rounds that count" if counts else "rounds turned away"] += 1
        if counts:
            outer.step(outer.as_sent(changes, not has_moved))  # The other worker has left.
        assert self.result.applied == counts
        self.adopt_rounding()
        expected.begin_round(self.held.dtype)
        # After a restart, a worker whose round had already ended has still sent nothing.
        self.is_uploaded = self.rounds is first or not self.team

    def changes(self):
        expected = self.expected
        start = cast(cast(cast(expected.start, expected.began_as), self.held.dtype), self.dtype)
        changes = {name: a - start[name] for name, a in cast(expected.local, self.dtype).items()}
        return {
            n: change for n, change in changes.items() if n not in self.held.frozen or change.any()
        }

    def adopt_rounding(self):
        """The plain optimizer works in float64. With the service's bits, all else can be exact."""
        outer, theirs = self.outer, self.service().params()
        tolerance = {"float32": 1e-5, "float64": 1e-12}[self.dtype]
        for name, array in theirs.items():
            np.testing.assert_allclose(array, outer.x[name], tolerance, tolerance, err_msg=name)
        outer.x = cast(theirs, self.dtype)

    def pull(self):
        rounds = self.rounds
        self.insist(self.pick([rounds.pull, lambda: rounds.session.load(self.held.model)]))
        self.expected.begin_round(self.held.dtype)
        self.is_uploaded = True

    def state(self):
        return self.pick([through_pickle, through_torch])(self.rounds.state_dict())

    def save(self):
        self.saved.append((self.state(), deepcopy(self.expected)))
        if self.is_uploaded:
            self.files.append((self.rounds.session.checkpoint(), deepcopy(self.expected.outer)))

    def load(self):
        if not self.saved:
            return False
        state, saved = self.pick(self.saved)
        is_model_last = self.rng.random() < 0.5
        if not is_model_last:
            self.load_model(saved.local)
        self.insist(lambda: self.rounds.load_state_dict(state, rewind=bool(self.team)))
        if is_model_last:
            self.load_model(saved.local)
        self.expect_loaded(saved, is_model_last)
        self.is_uploaded = True
        return True

    def load_model(self, values):
        self.held.write(cast(values, self.held.dtype), self.rng)

    def expect_loaded(self, saved, is_model_last):
        self.expected = expected = deepcopy(saved)
        if not saved.is_current:
            expected.is_void = True
            if not is_model_last:
                expected.local = cast(saved.outer.x, saved.began_as)
        expected.start, expected.is_replaced = dict(saved.outer.x), False
        expected.local = cast(expected.local, self.held.dtype)

    def restart(self):
        if self.saved and self.rng.random() < 0.5:
            state, saved = self.pick(self.saved)
            self.expect_loaded(saved, self.restart_from(saved.local, state))
            self.is_uploaded = not self.team
        elif self.is_uploaded:
            self.restart_without_state()
        else:
            return False
        return True

    def restart_from(self, values, state, dtype=None):
        """Returns whether the model was loaded last."""
        frozen = self.held.frozen
        self.held, order = self.new_model(), self.pick(["first", "second", "last"])
        if order == "first" and (dtype is None or self.dtype == "float32"):
            self.held.convert(dtype or self.held.dtype.name)
            self.load_model(values)
        self.reopen(self.held, self.pick([None, False, *[True] * bool(self.id)]))
        if dtype:
            self.held.convert(dtype)
            if frozen:
                self.held.freeze_or_thaw()
        if order == "second":
            self.load_model(values)
        self.insist(lambda: self.rounds.load_state_dict(state))
        if order == "last":
            self.load_model(values)
        return order == "last"

    def reopen(self, held, resume):
        self.log.append(f"resume={resume}")
        if not self.id:
            self.service().delete()
        self.open(held, resume)

    def restart_without_state(self):
        outer, held = self.expected.outer, self.new_model()
        if holds_the_sessions := self.rng.random() < 0.3:
            held.write(cast(outer.x, held.dtype), self.rng)
        resume, own = self.pick([None, False, *[True] * bool(self.id)]), held.read()
        self.reopen(held, resume)
        if self.team:
            starts_over = resume is False and (outer.rounds or not holds_the_sessions)
        else:
            starts_over = not self.id or resume is False or not (resume or outer.rounds)
        if starts_over:
            assert bits(held.read()) == bits(own)
            self.start_over()
            self.is_uploaded = not self.id
            if resume is None:  # Until then, a pull would take the session's weights.
                assert self.rounds.catch_up() == 0
            return
        self.expected.begin_round(held.dtype)
        if self.team or resume:
            return
        assert bits(held.read()) == bits(own)
        if holds_the_sessions:
            self.train()
            self.sync()
        else:
            with pytest.raises(Conflict, match=r"resume=True.*resume=False"):
                self.pick([self.rounds.sync, self.rounds.catch_up])()
            self.counts["refusals"] += 1
            self.pull()

    def restore(self):
        if not self.files:
            return False
        file, outer = self.pick(self.files)
        is_outside = self.is_uploaded and self.rng.random() < 0.5
        (self.service() if is_outside else self.rounds.session).restore(file)
        self.expected.outer, self.expected.is_replaced = deepcopy(outer), True
        self.is_uploaded = True
        return True

    def set_params(self):
        self.rounds.session.set_params(self.held.model)
        self.expected.outer.x = cast(self.expected.local, self.dtype)
        self.expected.begin_round(self.held.dtype)
        self.is_uploaded = True

    def another_worker(self):
        if not (self.is_uploaded and self.team and self.team["mode"] == "async"):
            return False
        session = self.client.session(self.id, worker="b")
        params = session.params()
        changes = {name: self.rng.normal(0, 0.1, array.shape) for name, array in params.items()}
        changes = cast(changes, self.dtype)
        session.update(params, {name: -change for name, change in changes.items()})
        session.leave()
        self.outer.step(changes)
        self.adopt_rounding()
        return True

    def rebind(self):
        self.held.rebind(self.rng)

    def convert(self):
        self.held.convert(self.pick(TYPES[self.dtype]))
        self.expected.local = cast(self.expected.local, self.held.dtype)

    def freeze(self):
        self.held.freeze_or_thaw()

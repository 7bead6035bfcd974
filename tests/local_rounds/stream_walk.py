"""The walk for rounds in fragments: faults and restarts come with an exchange under way."""

from contextlib import suppress
from copy import deepcopy

import numpy as np

from gradwire import Unavailable
from gradwire.local_rounds.streaming.plan import Plan
from tests.local_rounds.plain_stream import PlainStream
from tests.local_rounds.walk import Walk, cast

MOVES = {"step": 14, "sync": 1, "pull": 0.5, "save": 2, "load": 1, "restart": 2}
MOVES |= {"restore": 1, "rebind": 2, "freeze": 1, "another_worker": 2}


class StreamWalk(Walk):
    moves, outer = MOVES, None

    def begin(self):
        fragments, held = self.pick([1, 2, 3]), self.new_model()
        local_steps = fragments + self.pick([0, 1, 2, 4])
        timing = {
            "local_steps": local_steps,
            "delay": self.rng.integers(local_steps // fragments + 1),
        }
        timing["mix"] = self.pick([None, None, 0.25])
        self.arguments |= {"fragments": fragments, **timing}
        self.open(held, None)
        self.outer, names = self.new_outer(), list(held.read())
        runs = Plan(fragments=fragments, **timing).split([a.size for a in held.read().values()])
        self.plain = PlainStream(self.outer.x, [[names[p] for p in run] for run in runs], **timing)
        self.is_restored = self.is_declined = False
        """Whether the session has other weights than the next fragment's, or the one sent."""
        self.asks_for_turn = True
        """Whether no fragment has been sent since the start, a load or a pull."""

    def new_model(self):
        held = self.kind(self.dtype)
        values = {name: self.rng.normal(size=array.shape) for name, array in held.read().items()}
        held.write(cast(values, held.dtype), self.rng)
        return held

    def check(self):
        for name, array in self.held.read().items():
            np.testing.assert_allclose(array, self.plain.local[name], 1e-4, 1e-4, err_msg=name)
        assert self.rounds.local_step == self.plain.time

    def settle(self):
        """A fault may have struck the background thread, which the first call then reports."""
        with suppress(Unavailable):
            self.rounds.catch_up()
        assert self.rounds.catch_up() == self.outer.rounds // len(self.plain.fragments)
        if self.shares_turns and not self.plain.sent:
            self.plain.skip_to(self.outer.rounds)

    def adopt_rounding(self):
        theirs = self.service().params()
        for name, array in theirs.items():
            np.testing.assert_allclose(array, self.outer.x[name], 1e-4, 1e-4, err_msg=name)

    @property
    def shares_turns(self):
        return not self.team or self.team["mode"] == "sync"

    def train(self):
        local, values = self.plain.local, self.held.read()
        for name in values:
            if name not in self.held.frozen:
                step = self.rng.normal(0, 0.1, values[name].shape)
                local[name], values[name] = local[name] + step, values[name] + step
        self.held.write(cast(values, self.held.dtype), self.rng)

    def exchange(self):
        changes = self.plain.send()
        if self.shares_turns and self.asks_for_turn:
            self.plain.skip_to(self.outer.rounds + 1)
        self.asks_for_turn = False
        self.is_declined, self.is_restored = self.is_restored, False
        self.counts["rounds turned away" if self.is_declined else "rounds that count"] += 1
        if not self.is_declined:
            frozen = self.held.frozen
            moved = {n: c for n, c in changes.items() if n not in frozen or abs(c).max() > 1e-13}
            base = self.plain.base
            is_fresh = all(np.array_equal(base[name], x) for name, x in self.outer.x.items())
            self.outer.step(self.outer.as_sent(moved, is_fresh))  # The other worker has left.
        self.plain.receive(self.outer.x)
        self.turn_received, self.is_uploaded = self.outer.rounds, True

    def merged(self):
        if self.is_declined:
            self.plain.take(self.plain.base)
            if self.shares_turns:
                self.plain.skip_to(self.turn_received)
        return not self.is_declined

    def step(self):
        self.train()
        plain, applied, was_current = self.plain, None, self.is_current
        plain.time += 1
        while (is_merged := plain.merge_if_due()) or (plain.is_due and not plain.sent):
            if is_merged:
                applied = self.merged()
            else:
                self.exchange()
        if self.rng.random() < 0.5:
            self.result = self.rounds.step(weight=3)
        else:
            for _ in self.attempts(lambda: self.rounds.step(weight=3)):
                self.perhaps_restart_within_the_call(was_current)
            self.settle()
        assert (self.result and self.result.applied) == applied

    def sync(self):
        plain, was_current = self.plain, self.is_current
        if plain.sent:
            plain.merge()
            self.merged()
        for _ in plain.fragments:
            plain.time += plain.time_of(plain.turns + 1) - plain.time_of(plain.turns)
            self.exchange()
            plain.merge()
            self.merged()
        plain.take(self.outer.x)
        for _ in self.attempts(lambda: self.rounds.sync()):
            self.perhaps_restart_within_the_call(was_current)
        self.adopt_rounding()

    def perhaps_restart_within_the_call(self, was_current):
        if was_current and self.is_current and self.rng.random() < 0.3:
            self.log.append("restart within the call")
            self.counts["restarts within a call"] += 1
            self.wait_for_thread()
            with suppress(Unavailable):
                self.rounds.state_dict()
            self.restart_with(self.state(), self.held.read())
            self.asks_for_turn = None  # The retry may or may not have a fragment left to send.

    def pull(self):
        self.insist(self.rounds.pull)
        self.plain.take(self.outer.x)
        if self.shares_turns:
            self.plain.skip_to(self.outer.rounds)
        self.is_restored, self.is_uploaded, self.asks_for_turn = False, True, True

    @property
    def is_current(self):
        """Whether the session has the weights that this caller last had from it."""
        plain = self.plain
        known = plain.received if plain.sent else plain.base
        is_same = all(np.array_equal(known[name], x) for name, x in self.outer.x.items())
        return is_same and not (self.is_restored or self.is_declined)

    def save(self):
        if not self.is_current:
            return False
        expected = deepcopy((self.outer, self.plain))
        self.saved.append((self.state(), self.held.read(), expected))
        if self.is_uploaded:
            self.files.append((self.rounds.session.checkpoint(), expected[0]))
        self.counts["saves in flight"] += bool(self.plain.sent)
        return True

    def load(self):
        if not self.saved:
            return False
        state, _, expected = self.pick(self.saved)
        self.insist(lambda: self.rounds.load_state_dict(state, rewind=bool(self.team)))
        self.expect(expected)
        self.is_uploaded = True
        return True

    def restart(self):
        if not self.saved:
            return False
        state, values, expected = self.pick(self.saved)
        self.wait_for_thread()
        self.restart_with(state, values)
        self.expect(expected)
        return True

    def restart_with(self, state, values):
        frozen = self.held.frozen
        self.restart_from(values, state)
        if frozen:
            self.held.freeze_or_thaw()
        self.is_uploaded = not self.team

    def expect(self, expected):
        self.outer, self.plain = deepcopy(expected)
        self.asks_for_turn = True
        self.is_restored = self.is_declined = False

    def restore(self):
        if not (self.files and self.is_uploaded) or self.asks_for_turn is None:
            return False
        file, outer = self.pick(self.files)
        known = self.plain.received if self.plain.sent else self.plain.base
        if all(np.allclose(known[name], x, 1e-3, 1e-3) for name, x in outer.x.items()):
            return False  # At the same weights, a round is not dropped.
        self.wait_for_thread()
        self.pick([self.service(), self.rounds.session]).restore(file)
        self.outer, self.is_restored = deepcopy(outer), True
        return True

    def another_worker(self):
        self.wait_for_thread()
        return super().another_worker()

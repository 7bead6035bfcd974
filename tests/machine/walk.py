"""Random commands on random settings, with every reply and state checked against the model."""

import random
from collections import Counter
from copy import deepcopy

import numpy as np
import pytest

from gradwire.protocol.errors import Conflict, Invalid, NotFound, TooLarge
from gradwire.protocol.layout import Packed
from gradwire_service.sessions import (
    Checkpoint,
    RequestKey,
    RollAction,
)
from gradwire_service.sessions.machine import checkpoints, commands, lifecycle
from gradwire_service.sessions.records import events
from tests.machine.choices import (
    CHOICES,
    LEANINGS,
    SOLVERS,
    TIMEOUT,
    WIRES,
    WORKERS,
    breaks_promise,
    refusal,
)
from tests.machine.goal_model import GoalModel
from tests.machine.history_checks import check_history
from tests.machine.journal import LIMITS, Journal, created
from tests.machine.model import SHAPES, SIZE, sides_of
from tests.machine.stored import as_bytes
from tests.machine.token_holders import TokenHolders
from tests.machine.visitors import Visitors


class Walk(Visitors):
    def __init__(self, seed):
        self.random, self.normal = random.Random(seed), np.random.default_rng(seed).standard_normal
        self.shard_counts = random.Random(seed)
        self.token_holders = TokenHolders(random.Random(seed))
        self.seen, self.saved, self.keys = Counter(), None, 0
        self.dtype = self.pick(["float64", "float64", "float32"])
        shapes = [{"name": name, "shape": shape} for name, shape in SHAPES.items()]
        while word := refusal(settings := self.new_settings(LEANINGS[seed % len(LEANINGS)])):
            with pytest.raises(Invalid, match=word):
                created(shapes=shapes, **settings)
        self.workers, params = settings["workers"], self.new_params(settings)
        self.model = GoalModel(settings, params, lambda: self.journal.live)
        self.begin(created(params, shapes=shapes, dtype=self.dtype, **settings), 0.0)

    def new_settings(self, leaning):
        every = CHOICES | {"workers": WORKERS, "wire": WIRES} | leaning
        settings = {key: self.pick(choices) for key, choices in every.items()}
        workers = settings["workers"]
        return settings | {"workers": workers and workers | {"timeout_seconds": TIMEOUT}}

    def new_params(self, settings):
        return self.normal(SIZE).clip(*sides_of(settings)).astype(self.dtype)

    def begin(self, state, now, history=None):
        self.journal, self.callers, self.keyed = Journal(state, now, history), {}, []
        self.shard()
        self.token_holders.end_all()
        self.is_calm = True
        """Whether the team is just `count` workers that have never left."""
        self.latest, self.sent = {}, Counter()
        self.forgotten = []
        """The last steps of callers whose names were forgotten."""
        self.replaced = set()
        """The stamps of parameters that were replaced at step 0."""

    def shard(self):
        """Its own generator, so that the walk is the same with shards and without."""
        self.journal.shard(self.shard_counts.choice([2, 3, 4, 7]))

    def pick(self, choices):
        return self.random.choice(choices)

    def go(self, count):
        kinds = [self.step] * 24 + [self.resend, self.patch, self.pass_time] * 3
        kinds += [self.spoil, self.metric, self.repeat, self.put_params, self.snapshot]
        kinds += [self.pick([self.save, self.restore, self.fork, self.reimport]) for _ in range(3)]
        kinds += [self.save]
        if self.mode == "population":
            kinds += [self.visit] * 24 + [self.pass_time, self.look, self.resend_forgotten] * 3
            kinds += [self.close_round] * 2
        if self.workers:
            kinds += [self.roll, self.send_another, self.send_and_go]
            kinds += [self.join, self.leave] * self.pick([0, 1, 2])
        for _ in range(count):
            (kind := self.pick(kinds))()
            self.seen[kind.__name__] += 1
            self.check()
            self.seen[self.token_holders.act(self.journal)] += 1
            self.token_holders.check(self.journal)

    def check(self):
        state, model = self.journal.live, self.model
        ledger, params = state.ledger, state.tensors.optimizer.params
        assert (ledger.step, ledger.updates) == (model.step, model.updates)
        assert (ledger.window.count, len(ledger.round)) == (len(model.window), len(model.round))
        assert np.abs(params - model.params).max() <= self.tolerance * (1 + np.abs(params).max())
        error = state.tensors.named.get("carry", np.zeros(SIZE))
        assert np.abs(error - model.error).max() <= self.tolerance / 10 * (1 + np.abs(params).max())
        assert np.array_equal(params, params.clip(*sides_of(model.settings)))
        spent = ledger.spending.total if ledger.spending else 0
        assert spent == pytest.approx(sum(model.releases.values()))
        self.seen["noised"] += bool(spent)
        model.check()
        if not self.journal.sharded:
            self.shard()
        elif self.journal.sharded.commits:
            self.seen[f"shards in {self.mode}"] += 1
        check_history(self.journal.history, ledger, model)
        # So that the differences between float32 and float64 do not add up.
        model.point.params, model.error = params.astype(float), error.astype(float)

    @property
    def tolerance(self):
        return 1e-9 if self.dtype == "float64" else 1e-4

    def run_keyed(self, kind, *arguments):
        self.keys += 1
        key = self.pick([None, RequestKey(kind.__name__, str(self.keys), "digest")])
        reply = self.journal.run(command := kind(*arguments, limits=LIMITS, key=key))
        self.keyed += [(command, _position(reply))] if key else []

    def repeat(self):
        if self.keyed:
            command, first = self.pick(self.keyed[-5:])
            assert _position(self.journal.run(command)) == first
            self.follow_abandoned_round()
            assert all(isinstance(event, events.Closed) for event in self.journal.events)

    def changes(self, keys=tuple(CHOICES)):
        """Some new settings, and the error that they should meet, with a word of its message."""
        key, model = self.pick(keys), self.model
        new = model.settings | (changes := {key: self.pick(CHOICES[key])})
        if key == "schedule" and new["optimizer"] in SOLVERS:
            changes["optimizer"] = new["optimizer"]  # Or a hunt would replace its default rate.
        if breaks_promise(old := model.settings, new):
            return changes, (Conflict, "privacy")
        if word := refusal(new):
            return changes, (Invalid, word)
        was, now = ((each["privacy"], (each["clip"] or {}).get("each")) for each in (old, new))
        if new["privacy"] and was != now and (model.window or model.round):
            return changes, (Conflict, "waiting for their noise")
        points = [model.params, *([model.start[0].params] if model.start else [])]
        points += [] if model.best is None else [model.best]
        if key == "bounds" and not np.array_equal(points, np.clip(points, *sides_of(new))):
            return changes, (Invalid, "outside its bounds")
        is_batch, was_batch = (isinstance(each["reduce"], dict) for each in (new, model.settings))
        return changes, (Conflict, "reduce") if model.window and is_batch != was_batch else None

    def patch(self):
        changes, error = self.changes()
        if error:
            with pytest.raises(error[0], match=error[1]):
                self.run_keyed(commands.Patch, changes)
        else:
            self.run_keyed(commands.Patch, changes)
            self.model.change(changes)

    def meddle(self):
        """Something that can come between a gradient's first part and its commit."""
        changes, error = self.changes(["clip", "ema"])
        kind = self.pick(["metric", "patch", None, None, None, None])
        if kind == "patch" and not error:
            self.run_keyed(commands.Patch, changes)
            self.model.change(changes)
        elif kind:
            self.metric()

    def metric(self):
        value = self.pick([self.random.random(), self.random.random(), np.nan, -np.inf])
        self.model.measure(value, name := self.pick([None, None, "error", "accuracy"]))
        self.run_keyed(commands.Measure, value, None, name)

    def put_params(self):
        params, layout = self.new_params(self.model.settings), self.journal.live.setup.layout
        self.settle(self.model.round, "unused")
        self.model.replace_params(params)
        if not self.model.step:
            self.replaced.add(self.journal.live.ledger.stamp)
        self.run_keyed(commands.ReplaceParams, Packed(layout.everything, params), False)

    def save(self):
        file = memoryview(b"".join(checkpoints.write(self.journal.live, self.journal.history)))
        self.saved = Checkpoint(file, LIMITS), deepcopy(self.model), self.optimizer_bits()
        self.saved[1].forget_private_window()

    def optimizer_bits(self):
        return as_bytes(self.journal.live.tensors.places())

    def restore(self):
        if self.saved and breaks_promise(self.model.settings, self.saved[1].settings):
            with pytest.raises(Conflict, match="privacy"):
                self.run_keyed(commands.Restore, self.saved[0])
        elif self.saved:
            self.settle(self.model.round, "unused")
            live, self.model = self.model, deepcopy(self.saved[1])
            self.model.start_over(max(live.step, self.model.step) + 1)
            self.model.releases |= live.releases
            self.run_keyed(commands.Restore, self.saved[0])
            assert self.optimizer_bits() == self.saved[2]

    def fork(self):
        changes, error = self.changes()
        if not error:
            self.model.change(changes)
            self.model.forget_private_window()
            self.go_on_as(
                lifecycle.forked(self.journal.live, changes, LIMITS), self.journal.history
            )

    def reimport(self):
        self.save()
        self.model.forget_private_window()
        self.go_on_as(*lifecycle.imported(self.saved[0]))
        assert self.optimizer_bits() == self.saved[2]

    def go_on_as(self, state, history):
        now, self.model.round = self.journal.wall, {}
        if self.workers:
            self.model.replaced_at = self.model.step
        epoch = f"{self.random.getrandbits(64):016x}"
        self.begin(lifecycle.as_new_session(state, epoch, now), now, history)

    def snapshot(self):
        self.journal.load_snapshot()

    def pass_time(self):
        seconds = self.pick([0.1, 0.1, 0.1, 1, 3, -5, TIMEOUT + 1])
        self.journal.pass_time(seconds)
        # A worker that is silent for too long stops holding the others up.
        if self.workers and self.workers["mode"] == "ssp":
            self.is_calm &= abs(self.journal.wall) < 1 and seconds > 0

    def join(self):
        self.change_team(commands.Join)

    def leave(self):
        self.change_team(commands.Leave)

    def change_team(self, kind):
        if self.mode == "population":
            self.run_keyed(kind, self.name())
            assert not self.journal.events
            return
        self.is_calm, name = False, self.name()
        try:
            self.run_keyed(kind, name)
        except NotFound:
            assert kind is commands.Leave and name not in self.members()
        except TooLarge:
            assert len(self.members()) == LIMITS.max_workers
        else:
            member = self.members().get(name)
            assert member is None or member.left == (kind is commands.Leave)
        self.follow_roster()
        self.follow_abandoned_round()

    def follow_abandoned_round(self):
        if any(isinstance(event, events.Closed) for event in self.journal.events):
            model = self.model
            self.settle(model.round, "dropped")
            model.round = {}
            model.end_window()
            self.seen["abandoned"] += 1

    def roll(self):
        kind = self.pick(["start", "start", "call", "answer", "join", "withdraw", "regroup"])
        action = RollAction(self.name(), self.pick("xy"), kind)
        try:
            self.journal.run(commands.ActInRoll(action, limits=LIMITS))
        except TooLarge:
            assert len(self.members()) == LIMITS.max_workers
        except Invalid:
            assert self.mode == "population"
        self.follow_roster()


def _position(reply):
    shown = reply[0] if isinstance(reply, tuple) else reply or {}
    return [shown.get(name) for name in ("step", "stamp", "lr")]

"""One script's life, with all that can befall it, beside Optax's run of the same gradients."""

import time
import uuid
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradwire
from gradwire.checkpoint import Checkpoint
from gradwire.jax import remote
from tests.client.ctrl_c import CtrlC
from tests.jax_adapter.models import OPTIONS, adamw
from tests.support import proxy as faults

TYPES = [jnp.float32, jnp.float32, jnp.bfloat16, jnp.float16]
FAULTS = [faults.drop_reply, faults.cut_reply, faults.drop_request, faults.duplicate]
FAILURES = KeyboardInterrupt, gradwire.GradwireError, jax.errors.JaxRuntimeError, ValueError


def rate(count):
    """So uneven that a count which is off by one shows, and exact in any float type."""
    return 0.125 + 0.0625 * (count % 3)


@cache
def optax_twin(accumulate):
    optimizer = optax.MultiSteps(adamw(rate), accumulate)
    return optimizer.init, jax.jit(optimizer.update)


class Expected(NamedTuple):
    """Optax's run, in float32 whatever the model's types."""

    params: dict
    state: Any
    calls: int


class Saved(NamedTuple):
    params: dict
    state: Any
    checkpoint: bytes
    expected: Expected
    stored: Expected


def widened(tree):
    return {name: np.asarray(array, np.float32) for name, array in tree.items()}


def place_in(state):
    return getattr(state, "place", state)


class Walk:
    """`client` goes through `proxy` and never resends. `onlooker` is for the checks."""

    shapes = {"b": (), "w": (2, 3)}  # noqa: RUF012

    def __init__(self, seed, client, proxy, onlooker, tally):
        self.random = np.random.default_rng(seed)
        self.client, self.proxy, self.onlooker, self.tally = client, proxy, onlooker, tally
        self.choose_settings(seed)
        self.stored = {}  # By id: the run that the session holds.
        self.saves = []
        self.start(self.pick([None, False]))
        self.params = self.draw()
        self.init()
        self.begin()
        self.stored[self.session_id] = self.expected

    def choose_settings(self, seed):
        self.types = {name: self.pick(TYPES) for name in self.shapes}
        self.id = uuid.uuid4().hex if self.chance(0.7) else None
        self.accumulate = self.pick([1, 1, 2])
        self.settings = {"accumulate": self.accumulate, "dtype": self.pick(["float32", "float64"])}
        self.shards = 3 if seed % 3 == 1 else 1

    def go(self, moves):
        actions = [self.update] * 6 + [self.restart] * 2
        actions += [self.edit, self.look, self.save, self.restore, self.reload, self.spoil]
        for _ in range(moves):
            action = self.pick(actions)
            self.tally[action.__name__] += 1
            action()
        self.update()
        for id in self.stored:
            self.onlooker.session(id).delete()

    def update(self):
        first, second = self.draw(), self.draw()
        if self.chance(0.1):  # As a warm-up does.
            self.persist(lambda: self.call(first))
        if self.chance(0.8):
            self.params, self.state = self.persist(lambda: self.call(first))
            self.agree(self.after(first))
            return
        # A loop that goes on to its next batch after a failure: one of the two counts, once.
        gradients = iter([first])
        try:
            self.params, self.state = self.persist(lambda: self.call(next(gradients, second)))
        except FAILURES as error:
            assert "used already" in str(error)
            self.tally["refused: a used state"] += 1
            self.params, self.state = self.call(first)
        self.agree(self.after(first), self.after(second))

    def spoil(self):
        with pytest.raises(FAILURES, match="holds NaN"):
            self.call({name: grad * np.nan for name, grad in self.draw().items()})
        self.stored[self.session_id], self.is_stored = self.expected, True

    def edit(self):
        name, value = self.pick(list(self.shapes)), int(self.random.integers(-16, 16)) / 8
        place = tuple(self.random.integers(self.shapes[name])) if self.shapes[name] else ()
        if self.params[name][place] != value:
            self.params = self.params | {name: self.params[name].at[place].set(value)}
            params = self.expected.params | {name: np.array(self.expected.params[name])}
            params[name][place] = value
            self.expected, self.needs_params = self.expected._replace(params=params), True

    def look(self):
        if not self.is_stored and self.resume is not False:  # Its state is from before any update.
            with pytest.raises(gradwire.StepConflict, match="is from step 0"):
                self.optimizer.load(self.state, self.params)
            return
        loaded = self.persist(lambda: self.optimizer.load(self.state, self.params))
        self.needs_params = True
        if not self.is_stored:
            assert loaded is self.params
        elif self.chance(0.5):
            self.params, self.expected = loaded, self.stored[self.session_id]
        else:
            self.assert_near(loaded, self.stored[self.session_id].params)

    def save(self):
        if self.is_stored:
            checkpoint = self.optimizer.session(self.state).checkpoint()
            carry = jax.device_get((self.params, self.state))
            self.saves.append(
                Saved(*carry, checkpoint, self.expected, self.stored[self.session_id])
            )

    def restore(self):
        if not self.saves:
            return
        saved = self.pick(self.saves)
        if self.chance(0.3):
            self.start(self.any_resume())
            self.state = saved.state
        if self.chance(0.2):
            self.onlooker.session(self.session_id).delete()
        self.state = self.persist(lambda: self.optimizer.restore(self.state, saved.checkpoint))
        assert self.onlooker.session(self.session_id).settings["shards"] == self.shards
        self.stored[self.session_id], self.is_stored = saved.stored, True
        self.params, self.expected = jax.device_put(saved.params), saved.expected
        self.needs_params = True
        if self.chance(0.5):
            self.params = self.optimizer.load(self.state, self.draw())
            self.expected = saved.stored

    def reload(self):
        """A new process is given saved parameters and a saved state, but no checkpoint."""
        if self.chance(0.5):
            self.save()
        if not self.saves:
            return
        saved = self.saves[-1] if self.chance(0.7) else self.pick(self.saves)
        self.start(self.any_resume())
        if self.id and self.chance(0.5):
            self.params = self.draw()
            self.init()
        self.params, self.state = jax.device_put((saved.params, saved.state))
        self.expected, self.needs_params = saved.expected, True
        step, calls = int(place_in(saved.state).step), int(place_in(saved.state).calls)
        now = self.onlooker.session(self.session_id).next_step
        if not calls and step != now:
            self.begin()
        elif step == now:
            self.is_stored = True
        elif ~step != now:
            with pytest.raises(FAILURES, match="which is at step"):
                self.call(self.draw())
            self.tally["refused: a stale state"] += 1
            self.restart()
        else:  # It was saved before that run's first update.
            self.params = self.optimizer.load(self.state, self.params)
            self.expected, self.is_stored = self.stored[self.session_id], True

    def restart(self):
        resume = self.any_resume()
        self.start(resume)
        self.params = self.draw() if self.chance(0.6) else self.params
        self.init()
        stored = self.stored.get(self.session_id)
        if stored is None:
            self.begin()
            self.stored[self.session_id], self.is_stored = self.expected, True
        elif resume is False:
            self.begin()
        elif stored.calls < (1 if resume else self.accumulate):  # There is no run to lose yet.
            self.begin()
            self.update()
        else:
            self.go_on_from(stored, resume)

    def go_on_from(self, stored, resume):
        assert self.optimizer.count(self.state) == stored.calls
        self.expected, self.is_stored = stored, True
        theirs = self.onlooker.session(self.id).params()
        loads, grads = self.chance(0.5), self.draw()
        if not all((theirs[n].astype(a.dtype) == a).all() for n, a in self.params.items()):
            if resume is None:
                with pytest.raises(FAILURES, match=r"resume=True.*resume=False"):
                    self.call(grads)
                self.tally["refused: no choice"] += 1
                loads = True
            elif not loads:
                self.params, self.state = self.persist(lambda: self.call(grads))
                self.tally["first gradient skipped"] += 1
                self.agree(stored)
        if loads:
            self.params = self.persist(lambda: self.optimizer.load(self.state, self.params))
        else:
            self.update()

    def start(self, resume):
        """As a new process would."""
        options = OPTIONS | {"lr": rate, "shards": self.shards} | self.settings
        self.optimizer = remote("adamw", client=self.client, id=self.id, resume=resume, **options)
        self.resume = resume
        self.jitted = jax.jit(self.optimizer.update) if self.chance(0.3) else None

    def init(self):
        self.state, self.needs_params = self.optimizer.init(self.params), True

    def begin(self):
        """The run is to start over from the script's parameters."""
        params = widened(self.params)
        self.expected = Expected(params, optax_twin(self.accumulate)[0](params), 0)
        self.is_stored = not self.stored

    def call(self, grads):
        is_jitted = self.jitted and self.chance(0.7)
        self.tally["jitted calls" if is_jitted else "eager calls"] += 1
        update = self.jitted if is_jitted else self.optimizer.update
        params = self.params if self.needs_params or self.chance(0.8) else None
        updates, state = jax.block_until_ready(update(grads, self.state, params))
        return optax.apply_updates(self.params, updates), state

    def persist(self, call):
        """Call, perhaps with a lost reply or Ctrl-C, and again until nothing has come between."""
        while True:
            interrupts, is_faulty = CtrlC(self.random.integers(self.pick([200, 600, 1500]))), False
            if self.chance(0.25):
                plan = [self.pick(FAULTS)] + [faults.relay] * self.pick([0, 0, 0, 1, 2])
                self.proxy.choose = lambda _, plan=plan: plan.pop() if plan else faults.relay
                is_faulty = True
            try:
                with interrupts if self.chance(0.3) else nullcontext():
                    return call()
            except FAILURES as error:
                if interrupts.pressed:
                    self.tally["interrupts"] += 1
                    self.wait_for_abandoned_requests()
                elif is_faulty and "Unreachable" in f"{error!r} {error}":
                    self.tally["lost replies"] += 1
                else:
                    raise
            finally:
                self.proxy.choose = lambda _: faults.relay

    def wait_for_abandoned_requests(self):
        """An upload that landed after its repeat would make the walk depend on timing."""
        self.proxy.choose = lambda _: faults.relay
        self.client.close()
        self.client.schedules()  # The proxy accepts connections in order.
        self.client.close()
        # Ctrl-C can also leave a connection open with nobody to close it, hence the limit.
        limit = time.monotonic() + 1
        while any(c.fileno() >= 0 for c in self.proxy.connections) and time.monotonic() < limit:
            time.sleep(0.001)
        self.proxy.connections.clear()

    def after(self, grads):
        params, state, calls = self.expected
        updates, state = optax_twin(self.accumulate)[1](widened(grads), state, params)
        return Expected(widened(optax.apply_updates(params, updates)), state, calls + 1)

    def agree(self, *candidates):
        """The session and the caller are where Optax is, by one of these ways."""
        found = Checkpoint.read(self.onlooker.session(self.session_id).checkpoint())
        errors = []
        for expected in candidates:
            try:
                self.assert_matches(found, expected)
            except AssertionError as error:
                errors.append(error)
                continue
            # Rounding, which narrow types have in plenty, must not build up.
            self.expected = self.stored[self.session_id] = expected._replace(
                params=widened(found.params)
            )
            self.is_stored, self.needs_params = True, False
            self.tally["agreements"] += 1
            return
        raise errors[0]

    def assert_matches(self, found, expected):
        assert self.optimizer.count(self.state) == expected.calls
        assert (found.updates, found.accumulated) == divmod(expected.calls, self.accumulate)
        self.assert_near(found.params, expected.params)
        self.assert_near(self.params, expected.params)
        adam = expected.state.inner_opt_state[0]
        kept = {"state/exp_avg": adam.mu, "state/exp_avg_sq": adam.nu}
        for prefix, tensors in (kept | {"pending": expected.state.acc_grads}).items():
            for name, array in tensors.items():
                ours = found.entries.get(f"{prefix}/{name}", 0)
                np.testing.assert_allclose(ours, array, rtol=0, atol=1e-5)

    def assert_near(self, ours, theirs):
        for name, array in widened(ours).items():
            rounding = 4 * float(jnp.finfo(self.types[name]).eps)
            np.testing.assert_allclose(array, theirs[name], rtol=0, atol=1e-5 + rounding)

    @property
    def session_id(self):
        return bytes(np.asarray(place_in(self.state).id)).rstrip(b"\0").decode()

    def draw(self):
        values = {name: self.random.uniform(-2, 2, shape) for name, shape in self.shapes.items()}
        return jax.device_put(
            {name: np.asarray(values[name], self.types[name]) for name in self.shapes}
        )

    def any_resume(self):
        return self.pick([None, False, True] if self.id else [None, False])

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def chance(self, probability):
        return self.random.random() < probability

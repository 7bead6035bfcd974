"""Runs the state machine with no I/O. The journal is bytes in memory, and the clock is a number."""

import numpy as np

from gradwire.protocol.errors import GradwireError
from gradwire.protocol.layout import Packed
from gradwire_service.sessions import Limits, StepFields, Vector, read_setup
from gradwire_service.sessions.machine import lifecycle
from gradwire_service.sessions.machine.apply import apply
from gradwire_service.sessions.machine.commands import Answer, Gradient, Now, Step, Wait
from gradwire_service.sessions.machine.decide import decide
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.machine.tensors import Tensors
from gradwire_service.sessions.records import formats
from gradwire_service.sessions.records.full_history import History
from gradwire_service.sessions.records.ledger import Ledger
from tests.machine.sharded import Sharded
from tests.machine.stored import after, as_bytes, loaded, stored_form

LIMITS = Limits(1 << 30, 1 << 30, max_workers=5)


def created(params=None, **creation):
    """The state of a new session, with its tensors."""
    setup = read_setup({"shapes": {"w": [1]}} | creation, LIMITS)
    (tensors := Tensors(setup)).optimizer.replace_params(
        np.zeros(setup.layout.size) if params is None else params
    )
    return lifecycle.as_new_session(State(setup, Ledger(has_params=True), tensors), "e" * 16, 0.0)


def gradient_step(state, values, **fields):
    """The command for a whole gradient at the state's step."""
    setup, fingerprint = state.setup, repr(values)
    vector = Vector(Packed(setup.layout.everything, np.array(values, setup.layout.dtype)))
    gradient = Gradient(vector, fingerprint, setup.norm(vector.packed).finish(), setup)
    fields = StepFields(step=state.ledger.step, **fields)
    return Step(fields, gradient, fingerprint, None, limits=LIMITS)


def contents(state):
    arrays = as_bytes(state.tensors.stored_arrays()) if state.loaded else None
    return state.setup.stored_settings, formats.write_ledger(state.ledger), arrays


class Journal:
    """A live state, and two that know only what was stored: one with tensors, and one without."""

    def __init__(self, state, now=0.0, history=None):
        self.history = history or History()
        self.live, self.wall, self.steady, self.commits = state, now, now, 0
        self.events = []
        """Those of the last command."""
        self.sharded = None
        self.load_snapshot()

    def load_snapshot(self):
        image = formats.read(formats.write(self.live.image()), formats.IMAGES)
        self.replayed = loaded(image, as_bytes(self.live.tensors.stored_arrays()))
        self.watched = State.of(image)
        self._check()
        if self.sharded:
            self.sharded.load_snapshots()

    def shard(self, shards):
        """From now on, a sharded copy of the session must do the same, bit for bit."""
        self.sharded = Sharded.of(self.live, shards, LIMITS)

    def pass_time(self, seconds):
        """As on a replica, waits go on being measured when the wall clock steps back."""
        self.wall += seconds
        self.steady = max(self.wall, self.steady + max(0, seconds))

    def run(self, command):
        """What a transaction does. It also checks that only a commit changes anything."""
        self.events = []
        while True:
            state = self.live
            try:
                decision = self._decide(command, Now(self.wall, self.steady))
                if isinstance(decision, Wait):
                    return decision
                if isinstance(decision, Answer):
                    return decision.make()
                self.commits += 1
                decision.event.commit = f"{state.ledger.epoch[:8]}{self.commits:08x}"
                transition = apply(state, decision.event)
            finally:
                assert contents(state) == self._contents, "decide or apply changed its state"
            self.live, self.steady = transition.state, self.wall
            reply = decision.reply and decision.reply(self.live)
            self._replay(decision.event, transition.point)
            added = History.of([(transition.series, transition.point)] if transition.point else [])
            self.history = decision.event.history or History.joined([self.history, added])
            if transition.work:
                transition.work()
            self._check()
            if self.sharded:
                self.sharded.commit(self.live)
            if decision.reply:
                return reply
            command = decision.then or command

    def _decide(self, command, now):
        try:
            decision = decide(self.live, command, now)
        except GradwireError as error:
            self.sharded = self.sharded and self.sharded.decide(command, now, error)
            raise
        self.sharded = self.sharded and self.sharded.decide(command, now, decision)
        return decision

    def _replay(self, event, point):
        header, stored = stored_form(event)
        self.events.append(event)
        self.replayed = after(self.replayed, header, event.commit, stored, point)
        self.watched = after(self.watched, header, event.commit, None, point)

    def _check(self):
        self._contents = contents(self.live)
        assert self.replayed.ledger == self.watched.ledger == self.live.ledger
        assert self.replayed.setup.stored_settings == self._contents[0]
        assert self.watched.setup.stored_settings == self._contents[0]
        assert as_bytes(self.replayed.tensors.stored_arrays()) == self._contents[2]

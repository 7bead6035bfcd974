"""Runs the state machine with no I/O. The journal is bytes in memory, and the clock is a number."""

import numpy as np

from gradwire.protocol.layout import Packed
from gradwire_service.sessions import Limits, StepFields, Vector, read_setup
from gradwire_service.sessions.machine import lifecycle
from gradwire_service.sessions.machine.apply import apply, image_in
from gradwire_service.sessions.machine.commands import Answer, Gradient, Now, Step, Wait
from gradwire_service.sessions.machine.decide import decide
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.machine.tensors import Tensors
from gradwire_service.sessions.records import formats
from gradwire_service.sessions.records.base import Section
from gradwire_service.sessions.records.full_history import History
from gradwire_service.sessions.records.ledger import Ledger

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


def as_bytes(arrays):
    return {name: array.tobytes() for name, array in arrays.items()}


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
        self.load_snapshot()

    def load_snapshot(self):
        image = formats.read(formats.write(self.live.image()), formats.IMAGES)
        self.replayed = _loaded(image, as_bytes(self.live.tensors.stored_arrays()))
        self.watched = State.of(image)
        self._check()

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
                decision = decide(state, command, Now(self.wall, self.steady))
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
            if decision.reply:
                return reply
            command = decision.then or command

    def _replay(self, event, point):
        stored = as_bytes(
            {**(event.vector.stored_arrays() if event.vector else {}), **event.arrays}
        )
        event.list_sections([Section(name, len(data), "", 0) for name, data in stored.items()])
        header = formats.write(event)
        self.events.append(event)
        self.replayed = _after(self.replayed, header, event.commit, stored, point)
        self.watched = _after(self.watched, header, event.commit, None, point)

    def _check(self):
        self._contents = contents(self.live)
        assert self.replayed.ledger == self.watched.ledger == self.live.ledger
        assert self.replayed.setup.stored_settings == self._contents[0]
        assert self.watched.setup.stored_settings == self._contents[0]
        assert as_bytes(self.replayed.tensors.stored_arrays()) == self._contents[2]


def _after(state, header, commit, stored, point):
    event = formats.read(header, formats.EVENTS)
    event.commit = commit
    if image := image_in(event):
        event.prepared = State.of(image) if stored is None else _loaded(image, stored)
    elif stored:
        event.attach(_as_arrays(stored), state.setup.layout)
    transition = apply(state, event)
    assert transition.point == point
    if transition.work:
        transition.work()
    return transition.state


def _loaded(image, stored):
    state, arrays = State.of(image), _as_arrays(stored)
    tensors = Tensors(state.setup)
    for name, place in tensors.places().items():
        place[...] = arrays[name].view(place.dtype)
    tensors.load(state.setup, arrays)
    return state._replace(loaded=tensors)


def _as_arrays(stored):
    return {name: np.frombuffer(bytearray(data), np.uint8) for name, data in stored.items()}

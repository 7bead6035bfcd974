"""A sharded copy of a session, with no I/O. It must decide and compute as the whole one does."""

import math
import random
from contextlib import contextmanager
from unittest.mock import patch

import msgspec
from msgspec.structs import replace

from gradwire.protocol import safetensors
from gradwire.protocol.errors import GradwireError, Invalid
from gradwire_service.optim import noise
from gradwire_service.sessions import Checkpoint, StepResult
from gradwire_service.sessions.arrays import slicing
from gradwire_service.sessions.machine import checkpoints, commands
from gradwire_service.sessions.machine.apply import apply, image_in
from gradwire_service.sessions.machine.commands import Answer, Commit
from gradwire_service.sessions.machine.decide import decide
from gradwire_service.sessions.machine.decide.edits import restoring_slice
from gradwire_service.sessions.machine.shards import questions
from gradwire_service.sessions.machine.shards.answering import Respondent
from gradwire_service.sessions.machine.shards.asking import SlicedTensors
from gradwire_service.sessions.machine.shards.setups import SliceSetup
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.records import formats
from tests.machine.stored import after, as_bytes, loaded, stored_form


class Sharded:
    def __init__(self, state, slices):
        self.state, self.slices, self.commits = state, slices, 0
        self._respondents = [Respondent() for _ in slices]
        self._random = random.Random(len(slices))

    @classmethod
    def of(cls, whole, shards, limits):
        """By way of a checkpoint. None if it cannot have shards, or holds more than a file."""
        ledger = whole.ledger
        if ledger.round or ledger.descent or (whole.setup.privacy and ledger.window.count):
            return None
        try:
            checkpoint = Checkpoint(memoryview(b"".join(checkpoints.write(whole))), limits, shards)
        except Invalid as error:
            return _unless_other_cause(error)
        setup = checkpoint.setup
        source, slices = checkpoint.state(setup).loaded.source, []
        for shard in setup.shards:
            tensors = source(own := SliceSetup(setup, shard))
            tensors.deltas = whole.tensors.deltas and slicing.cut(whole.tensors.deltas, own.layout)
            slices.append(State(own, ledger, tensors, whole.commit))
        return cls(State(setup, ledger, SlicedTensors(setup), whole.commit), slices)

    def load_snapshots(self):
        for shard, state in enumerate(self.slices):
            image = formats.read(formats.write(state.image()), formats.IMAGES)
            copy = loaded(image, as_bytes(state.tensors.stored_arrays()))
            self.slices[shard] = copy._replace(commit=state.commit)

    def decide(self, command, now, expected):
        """Check the decision. None if the session has become one that cannot have shards."""
        self._offered = command.gradient.vector if getattr(command, "gradient", None) else None
        try:
            self._decision = found = self._ask_and_decide(command, now)
        except GradwireError as error:
            if isinstance(command, commands.Patch | commands.Restore) and "shards" in error.detail:
                return self if isinstance(expected, GradwireError) else _unless_other_cause(error)
            assert (type(error), error.detail) == (type(expected), getattr(expected, "detail", ""))
            return self
        if isinstance(expected, Answer):
            _check_reply(found, expected.make())
        elif isinstance(expected, Commit):
            _check_event(found.event, expected.event)
            if image_in(found.event) and found.event.prepared.ledger.descent:
                return None
        else:
            assert found == expected
        return self

    def commit(self, whole):
        """`whole` is the other session after the same event."""
        event = self._decision.event
        event.commit = whole.commit
        for shard, state in enumerate(self.slices):
            self.slices[shard] = self._after(state, self._own_event(state, event))
        event.vector = None
        self.state = apply(self.state, event).state
        self.commits += 1
        assert _entries(self._checkpoint()) == _entries(checkpoints.write(whole))
        if deltas := whole.tensors.deltas:
            _check_vector(slicing.joined([each.tensors.deltas for each in self.slices]), deltas)

    def _ask_and_decide(self, command, now):
        tensors = SlicedTensors(self.state.setup)
        while True:
            try:
                decision = decide(self.state._replace(loaded=tensors), command, now)
                return decision.make() if isinstance(decision, Answer) else decision
            except questions.Unanswered as stop:
                question = stop.question
            try:
                tensors.hear(question, [self._answer(state, question) for state in self.slices])
            except Invalid as refusal:
                tensors.hear_refusal(question, refusal.detail)

    def _answer(self, state, question):
        """Both go as bytes, as between replicas."""
        question = msgspec.msgpack.decode(msgspec.msgpack.encode(question), type=type(question))
        with self._asking(state) as respondent:
            answer = respondent.answer(state, question, _cut(self._offered, state))
        if isinstance(question, questions.Values):
            return answer
        return msgspec.msgpack.decode(msgspec.msgpack.encode(answer), type=question.answer)

    def _own_event(self, state, event):
        if image_in(event):
            return restoring_slice(event, SliceSetup(event.prepared.setup, state.setup.shard))
        own = formats.read(formats.write(event), formats.EVENTS)
        own.commit = event.commit
        last = event.prepared if isinstance(event.prepared, questions.OfUpdate) else None
        with self._asking(state) as respondent:
            respondent.fill_in(state, own, last, _cut(event.vector, state))
        return own

    def _after(self, state, event):
        """As at the replica that proposed it, or as at one that reads it from the store."""
        transition = apply(state, event)
        if self._random.random() < 0.5:
            header, stored = stored_form(event)
            return after(state, header, event.commit, stored, transition.point)
        if transition.work:
            transition.work()
        return transition.state

    @contextmanager
    def _asking(self, state):
        layout, respondent = state.setup.layout, self._respondents[state.setup.shard]
        if self._random.random() < 0.2:
            respondent.release_arrays()
        if not state.setup.privacy:
            yield respondent
            return
        own = noise.standard_normal(layout.whole.size)[layout.start : layout.stop]
        with patch.object(noise, "standard_normal", lambda size: own):
            yield respondent

    def _checkpoint(self):
        stored = bytearray()

        def write_at(offset, data):
            stored.extend(bytes(max(0, offset + len(data) - len(stored))))
            stored[offset : offset + len(data)] = data

        assembly = checkpoints.Assembly(write_at)
        for state in self.slices:
            assembly.add(state)
        return assembly.file(self.state, None, memoryview(stored))


def _unless_other_cause(error):
    assert "whole" in error.detail, error.detail


def _cut(vector, state):
    return vector and slicing.cut(vector, state.setup.layout)


def _entries(pieces):
    entries = safetensors.load(b"".join(pieces))[0]
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in entries.items()}


def _check_event(found, expected):
    """Only the norm of the deltas, which is for show, is summed in another order."""
    assert type(found) is type(expected)
    if image_in(found) or hasattr(found, "settings"):
        return
    ours, theirs = getattr(found, "outcome", None), getattr(expected, "outcome", None)
    if ours and theirs and theirs.update_norm:
        assert math.isclose(ours.update_norm, theirs.update_norm, rel_tol=1e-12)
        found.outcome = replace(ours, update_norm=theirs.update_norm)
    assert found == expected


def _check_reply(found, expected):
    if isinstance(expected, StepResult):
        assert (found.receipt, found.kind, found.notes) == (
            (expected.receipt, expected.kind, expected.notes)
        )
        _check_vector(found.vector, expected.vector)


def _check_vector(found, expected):
    assert found.packed.selection.same_as(expected.packed.selection)
    assert found.packed.values.tobytes() == expected.packed.values.tobytes()
    assert found.raw() == expected.raw()

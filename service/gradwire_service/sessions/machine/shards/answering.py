"""A slice's side: it answers questions, and makes its own share of each event."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from gradwire.protocol import media
from gradwire.protocol.errors import PartsMissing
from gradwire.protocol.layout import Array, Packed
from gradwire_service.sessions.arrays import slicing
from gradwire_service.sessions.arrays.vectors import Vector
from gradwire_service.sessions.config.settings import Settings
from gradwire_service.sessions.machine import window
from gradwire_service.sessions.machine.draft import Draft
from gradwire_service.sessions.machine.points import POINTS
from gradwire_service.sessions.machine.shards import questions
from gradwire_service.sessions.machine.shards.questions import Question, Subject
from gradwire_service.sessions.machine.shards.setups import SliceSetup
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.records.base import Event


class Remeasure(Exception):
    """The slice's share of the gradient is no longer the one that was measured."""


class Respondent:
    """It keeps its latest draft, so that each question builds on the last. That is only a cache."""

    def __init__(self) -> None:
        self._about: tuple[str, Subject] | None = None
        self._draft: Draft | None = None
        self._noised: Mapping[str, Array] = {}

    def release_arrays(self) -> None:
        """The slice is leaving memory. Any noise stays, since it cannot be drawn again."""
        self._draft = None

    def forget(self) -> None:
        self._about, self._draft, self._noised = None, None, {}

    def has_answered(self, state: State, question: questions.OfUpdate) -> bool:
        return self._draft is not None and self._about == (state.commit, question.subject)

    def answer(self, state: State, question: Question[Any], offered: Vector | None) -> Any:
        """`offered` is this slice of the asking request's own gradient."""
        setup, tensors = cast(SliceSetup, state.setup), state.tensors
        match question:
            case questions.EachNorm(subject):
                gradients = _gradients(state, subject, offered)
                return [setup.norm(gradient.packed).squares() for gradient in gradients]
            case questions.Measure(subject):
                return _measured(setup, self._draft_of(state, subject, offered))
            case questions.CheckPlan(subject, hyperparameters):
                return self._draft_of(state, subject, offered).check_plan(hyperparameters)
            case questions.Edges(subject, hyperparameters):
                return self._draft_of(state, subject, offered).edges(hyperparameters)
            case questions.Attempt(subject, hyperparameters, edges, measured):
                draft = self._draft_of(state, subject, offered)
                if measured and _measured(setup, draft).squares != measured[setup.shard]:
                    raise Remeasure
                return draft.attempt(hyperparameters, _neighbours(setup, draft, edges))
            case questions.CheckBounds(settings):
                return tensors.require_inside(setup.with_settings(Settings.read(settings)))
            case questions.Latest() if tensors.deltas:
                skip = media.to_skip(slicing.whole_form(tensors.deltas).packed.selection)
                return questions.Deltas(skip, tensors.basis)
            case questions.Values("deltas"):
                return tensors.deltas
            case questions.Values(view):
                return Vector(Packed(setup.layout.everything, POINTS[view](state)[0]))
        return None

    def fill_in(
        self,
        state: State,
        event: Event,
        last: questions.OfUpdate | None,
        offered: Vector | None,
    ) -> None:
        """Give the session's event this slice's arrays. `last` is its draft's last question."""
        event.vector = offered
        if last:
            draft = self._draft_of(state, last.subject, offered)
            if isinstance(last, questions.Attempt):
                verdict = self.answer(state, last, offered)
                if not verdict.is_finite:  # It was worked out again, and BLAS gave other bits.
                    raise Remeasure
            event.prepared, event.arrays = draft.prepared, draft.arrays

    def _draft_of(self, state: State, subject: Subject, offered: Vector | None) -> Draft:
        if (state.commit, subject) != self._about:
            self.forget()
        if self._draft is None:
            gradients, given = _gradients(state, subject, offered), self._noised
            if subject.norms:
                given = {**given, **window.recorded_norms(subject.norms, state.setup)}
            self._draft = Draft(state, subject.purpose, subject.arrivals, gradients, given=given)
            self._about = state.commit, subject
            self._noised = self._draft.arrays if state.setup.privacy else {}
        return self._draft


def _gradients(state: State, subject: Subject, offered: Vector | None) -> list[Vector]:
    if subject.is_round:
        return state.tensors.held_in_round(subject.arrivals)
    if offered is None:
        raise gone()
    return [offered]


def gone() -> PartsMissing:
    return PartsMissing(
        "A slice of this upload is gone. Send the step again, with a new upload id."
    )


def _measured(setup: SliceSetup, draft: Draft) -> questions.Measured:
    packed = draft.gradient.packed
    squares, clamps = setup.norm(packed).squares(), setup.clip_norm and setup.clip_value
    return questions.Measured(
        squares,
        setup.norm(packed, setup.clip_value).squares() if clamps else None,
        None if squares.is_finite else draft.culprit(),
        draft.is_lossy,
        any(draft.seams),
        draft.foreseen(),
    )


def _neighbours(setup: SliceSetup, draft: Draft, edges: list[tuple[bytes, bytes]]) -> Array | None:
    """The other values of this slice's seams. A block may reach over several small slices."""
    if not (edges and any(seams := draft.seams)):
        return None
    dtype = setup.layout.dtype
    before = np.frombuffer(b"".join(last for _, last in edges[: setup.shard]), dtype)
    after = np.frombuffer(b"".join(first for first, _ in edges[setup.shard + 1 :]), dtype)
    return np.concatenate([before[len(before) - seams[0] :], after[: seams[1]]])

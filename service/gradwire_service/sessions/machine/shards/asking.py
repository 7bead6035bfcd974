"""What `decide` has in place of a sharded session's arrays: the slices' answers so far."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import numpy as np
from msgspec import msgpack
from msgspec.structs import replace

from gradwire.protocol import media
from gradwire.protocol.errors import Invalid
from gradwire.protocol.layout import Array
from gradwire_service.sessions.arrays import slicing
from gradwire_service.sessions.arrays.norms import norm_of
from gradwire_service.sessions.arrays.vectors import Vector
from gradwire_service.sessions.machine.setup import Setup
from gradwire_service.sessions.machine.shards import questions
from gradwire_service.sessions.machine.shards.questions import (
    Purpose,
    Question,
    Subject,
    Unanswered,
    Verdict,
)
from gradwire_service.sessions.machine.shards.setups import SliceSetup
from gradwire_service.sessions.machine.tensors import Tensors
from gradwire_service.sessions.records.steps import Arrival, Hyperparameters

A = TypeVar("A")


class SlicedTensors(Tensors):
    """It holds no array. A call that needs an answer which it lacks raises `Unanswered`."""

    def __init__(
        self,
        setup: Setup,
        source: Callable[[SliceSetup], Tensors] | None = None,
        gives_values: bool = True,
    ) -> None:
        """In a state that is yet to be stored, `source` makes each slice's arrays.

        Without `gives_values`, replies are outlines, and their callers ask the slices themselves.
        """
        self._setup, self._gives_values = setup, gives_values
        self._answers: dict[bytes, list[Any] | str] = {}
        self.source, self.deltas = source, None
        self.window, self.round = [], {}

    def ask(self, question: Question[A]) -> list[A]:
        """Each slice's answer, in order."""
        if (answers := self._answers.get(msgpack.encode(question))) is None:
            raise Unanswered(question)
        if isinstance(answers, str):
            raise Invalid(answers)
        return answers

    def hear(self, question: Question[A], answers: list[A]) -> None:
        self._answers[msgpack.encode(question)] = answers

    def hear_refusal(self, question: Question[Any], detail: str) -> None:
        """`decide` must meet it where it asked, since it may then drop a round."""
        self._answers[msgpack.encode(question)] = detail

    def places(self) -> dict[str, Array]:
        return {}

    def stored_arrays(self) -> dict[str, Array]:
        return {}

    def load(self, setup: Setup, arrays: Mapping[str, Array]) -> None:
        pass

    def has_finished_with(self, gradient: Vector) -> bool:
        return True

    def held_in_round(self, arrivals: Sequence[Arrival]) -> list[Vector]:
        return []

    def latest_deltas(self) -> Vector | None:
        if self._gives_values:
            vectors = self.ask(questions.Values("deltas"))
            return slicing.joined(vectors) if all(vectors) else None
        if not (all(found := self.ask(questions.Latest())) and found[0]):
            return None
        return slicing.outline(media.from_skip(self._setup.layout, found[0].skip))

    def latest_basis(self) -> str | None:
        """Each slice has previews of its own, so this lists a basis for each."""
        if self._gives_values:
            return None
        return ",".join((each and each.basis) or "" for each in self.ask(questions.Latest()))

    def copy_params(self) -> Vector:
        if self._gives_values:
            return slicing.joined(self.ask(questions.Values("train")))
        self.ask(questions.KeepParams())
        return slicing.outline(self._setup.layout.everything)

    def require_inside(self, setup: Setup) -> None:
        self.ask(questions.CheckBounds(setup.stored_settings))


class SlicedDraft:
    """A `Draft` that every slice makes of its own share. It adds up what they find."""

    values = np.empty(0)
    arrays: Mapping[str, Array] = {}

    def __init__(
        self, setup: Setup, tensors: Tensors, purpose: Purpose, arrivals: Sequence[Arrival]
    ) -> None:
        self._setup, self._ask = setup, cast(SlicedTensors, tensors).ask
        is_round = setup.policy.holds_rounds and purpose in ("gather", "combine")
        # The time changes whenever the step is decided again, and no slice needs it.
        self._subject = Subject(purpose, [replace(each, time=0.0) for each in arrivals], is_round)
        if setup.clip_each and purpose != "check":
            by_gradient = zip(*self._ask(questions.EachNorm(self._subject)), strict=True)
            self._subject = replace(self._subject, norms=list(map(norm_of, by_gradient)))
        self.prepared: questions.OfUpdate = questions.Measure(self._subject)

    @property
    def is_lossy(self) -> bool:
        return self._measured[0].is_lossy

    def norm(self) -> float:
        return norm_of([each.squares for each in self._measured])

    def clamped_norm(self) -> float:
        return norm_of([each.clamped for each in self._measured if each.clamped])

    def culprit(self) -> str | None:
        return next((each.culprit for each in self._measured if each.culprit), None)

    def check_plan(self, hyperparameters: Hyperparameters) -> None:
        self._ask(questions.CheckPlan(self._subject, hyperparameters))

    def attempt(self, hyperparameters: Hyperparameters) -> Verdict:
        edges = []
        if hyperparameters.lossy and any(each.has_seams for each in self._measured):
            edges = self._ask(questions.Edges(self._subject, hyperparameters))
        is_noised = self._setup.privacy and self._subject.purpose == "combine"
        measured = [each.squares for each in self._measured] if is_noised else []
        self.prepared = questions.Attempt(self._subject, hyperparameters, edges, measured)
        foreseen = filter(None, (each.foreseen for each in self._measured))
        verdicts = [verdict for guess, verdict in foreseen if guess == hyperparameters]
        if len(verdicts) < len(self._measured):
            verdicts = self._ask(self.prepared)
        return Verdict(
            sum(each.squares for each in verdicts),
            all(each.is_finite for each in verdicts),
            next((each.culprit for each in verdicts if each.culprit), None),
            max((each.largest for each in verdicts), key=lambda largest: largest[0]),
        )

    @property
    def _measured(self) -> list[questions.Measured]:
        return self._ask(questions.Measure(self._subject))

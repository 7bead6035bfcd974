"""What a sharded session asks of its slices, and what each answers. All can travel as bytes."""

from typing import Any, ClassVar, Generic, Literal, TypeVar

import msgspec

from gradwire_service.sessions.arrays.norms import Squares
from gradwire_service.sessions.records.steps import Arrival, Hyperparameters

A = TypeVar("A")
Purpose = Literal["gather", "combine", "check", "alone"]
"""Gradients join a window or fill it. Before that, one may be checked for form or tried alone."""


class Question(msgspec.Struct, Generic[A], frozen=True, tag=True):
    """Each slice answers from its own state at one commit, and changes nothing."""

    answer: ClassVar[Any] = None
    """`A`, for reading an answer back."""


class Unanswered(Exception):
    """From `decide`: put this question to the slices, and then decide again."""

    def __init__(self, question: Question[Any]) -> None:
        self.question = question


class Subject(msgspec.Struct, frozen=True):
    """Some gradients on their way to an update."""

    purpose: Purpose
    arrivals: list[Arrival]
    is_round: bool
    """Whether the slices hold the gradients already. If not, it is the request's own."""
    norms: list[float] = []
    """Under `clip.each`, those of the whole gradients."""


class Verdict(msgspec.Struct, frozen=True):
    """What came of working out an update."""

    squares: float
    """Of its deltas."""
    is_finite: bool = True
    culprit: str | None = None
    """The first tensor whose deltas are not finite."""
    largest: tuple[float, str] = (0.0, "")
    """If only the state overflows, the largest value of the gradient and its tensor."""
    damping: float | None = None


class Measured(msgspec.Struct, frozen=True):
    squares: Squares
    clamped: Squares | None
    """After `clip.value`, if `clip.norm` goes by that."""
    culprit: str | None
    is_lossy: bool
    has_seams: bool
    foreseen: tuple[Hyperparameters, Verdict] | None
    """The answer to an `Attempt` with these, if previews have worked it out. That saves asking."""


class Deltas(msgspec.Struct, frozen=True):
    skip: str
    basis: str | None


class EachNorm(Question[list[Squares]], frozen=True):
    subject: Subject
    answer = list[Squares]


class Measure(Question[Measured], frozen=True):
    subject: Subject
    answer = Measured


class CheckPlan(Question[None], frozen=True):
    subject: Subject
    hyperparameters: Hyperparameters


class Edges(Question[tuple[bytes, bytes]], frozen=True):
    """The values that a slice has in its first seam and in its last, before they are rounded."""

    subject: Subject
    hyperparameters: Hyperparameters
    answer = tuple[bytes, bytes]


class Attempt(Question[Verdict], frozen=True):
    subject: Subject
    hyperparameters: Hyperparameters
    edges: list[tuple[bytes, bytes]] = []
    measured: list[Squares] = []
    """With `privacy`. A slice that has since drawn other noise must be measured again."""
    answer = Verdict


OfUpdate = Measure | Attempt
"""A slice that has answered an update's last question has all that its event needs."""


class CheckBounds(Question[None], frozen=True):
    settings: dict[str, Any]


class Latest(Question[Deltas | None], frozen=True):
    """The form of the deltas that led to this step, if they are still held."""

    answer = Deltas | None


class KeepParams(Question[None], frozen=True):
    """The caller will come for this step's parameters, by when there may have been other steps."""


class Values(Question[Any], frozen=True):
    """A slice's deltas, or a `view` of its parameters. Only this process's slices are asked."""

    of: str

"""The journal's records. These are a stored format: a field's name and default never change.

An event holds everything that depends on a clock or that another CPU could round differently,
so applying it gives the same bits anywhere.
"""

from typing import Annotated, Any, Literal, TypeVar, cast

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from gradwire.protocol.errors import Conflict
from gradwire_service.optim import Progress
from gradwire_service.sessions.repeats import BEFORE_DIGEST

FORMAT = 1
Natural = Annotated[int, msgspec.Meta(ge=0)]
Amount = Annotated[float, msgspec.Meta(ge=0)]
T = TypeVar("T")


class Stored(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Section(msgspec.Struct, frozen=True, array_like=True):
    """A named stretch of a record's payload: its next `chunks`, or with none its inline bytes."""

    name: str
    size: int
    digest: str
    chunks: int


class Arrival(Stored):
    """A gradient, without its values."""

    worker: str
    step: Natural
    fingerprint: str
    time: float
    upload: str | None = None
    """Tells a repeat by its request, where there is no `step` or no body to tell it by."""
    weight: Amount = 1.0
    scale: Amount = 1.0
    staleness: Natural | None = None
    clock: Natural = 0
    """In ssp, the worker's gradients so far. One that comes back starts level with the slowest."""
    loss: float | None = None
    diverged: bool = False
    """Not finite, during a hunt. Its values are not stored."""
    options: list[dict[str, Any]] = []
    """This step's own options, `lr` among them: for each of the setup's rules, or for none."""


class Terms(Stored):
    """All that an update depends on, besides its gradient and the state."""

    rates: list[float]
    clip_factor: float = 1.0
    options: list[dict[str, Any]] = []
    lossy: bool = False


class Outcome(Stored):
    """What came of the gradients in a full window."""

    result: Literal["updated", "dropped", "restarted"]
    progress: Progress = Progress()
    terms: Terms | None = None
    loss: float | None = None
    grad_norm: float | None = None
    update_norm: float | None = None
    damping: float | None = None
    reason: str | None = None


class Image(Stored):
    """A whole session, with its arrays in the payload. Also the header of a snapshot."""

    shapes: list[tuple[str, tuple[int, ...]]]
    dtype: str
    ordered: bool
    settings: dict[str, Any]
    ledger: msgspec.Raw
    sections: list[Section] = []


class _Event(Stored, tag_field="kind", tag=str.lower, kw_only=True):
    step: int
    """The session's step once this is applied."""
    time: float
    key: str | None = None
    """The text of the caller's `RequestKey`."""
    sections: list[Section] = []


class Stepped(_Event):
    """A gradient went into the window, and if that filled it, had an outcome."""

    arrival: Arrival
    outcome: Outcome | None = None


class Contributed(_Event):
    """A gradient joined the open round."""

    arrival: Arrival


class Closed(_Event):
    """The round's gradients went into the window."""

    outcome: Outcome | None = None


class Declined(_Event):
    """A worker's gradient came too late to be used."""

    arrival: Arrival
    reason: str


class Left(_Event):
    worker: str
    forget: bool = False


class Joined(_Event):
    """Stored as a `Left` with a mark in its key. To release 0.1.0, that worker stays away."""

    worker: str


class Measured(_Event):
    value: float | None
    progress: Progress
    report: int | None = None


class Changed(_Event):
    settings: dict[str, Any]
    progress: Progress


RollActionKind = Literal["start", "call", "answer", "join", "follow", "withdraw", "regroup"]


class RollAction(msgspec.Struct, array_like=True):
    """What a worker's process does in the roll call.

    It is the name of an empty section in a `Changed` that changes nothing. Release 0.1.0 replays
    that, and passes over the section.
    """

    worker: str
    token: str
    kind: RollActionKind

    def as_section(self) -> Section:
        return _empty_section(_ROLL + _encoder.encode(self).decode())

    @classmethod
    def within(cls, event: Changed) -> "RollAction | None":
        if not (event.sections and (name := event.sections[0].name).startswith(_ROLL)):
            return None
        return msgspec.json.decode(name.removeprefix(_ROLL), type=cls)


class Replaced(_Event):
    """New parameters."""


class Restored(_Event):
    image: Image


class Rewound(_Event):
    """A replica found that the store had lost commits."""


_OfGradients = Stepped | Contributed | Closed | Declined
_StoredEvent = _OfGradients | Left | Measured | Changed | Replaced | Restored | Rewound
Event = _StoredEvent | Joined
_JOINED, _DIGEST, _ROLL = "joined:", "request:", "roll:"

_encoder = msgspec.json.Encoder()
_envelopes = msgspec.json.Decoder(tuple[int, msgspec.Raw])
EVENTS: msgspec.json.Decoder[Event] = msgspec.json.Decoder(_StoredEvent)
IMAGES = msgspec.json.Decoder(Image)


def encode(record: Event | Image) -> bytes:
    if not isinstance(record, Image) and (record.key or isinstance(record, Joined)):
        record = _in_format_1(record)
    return _encoder.encode((FORMAT, record))


def decode(header: bytes, decoder: msgspec.json.Decoder[T]) -> T:
    version, body = _envelopes.decode(header)
    check_format(version)
    record = decoder.decode(body)
    return cast(T, _from_format_1(record)) if isinstance(record, _Event) and record.key else record


def _empty_section(name: str) -> Section:
    return Section(name, 0, xxh3_64_hexdigest(b""), 0)


def _in_format_1(event: Event) -> Event:
    """Release 0.1.0 compares a key whole, so its digest goes in the name of an empty section."""
    key, _, digest = (event.key or "").partition(BEFORE_DIGEST)
    sections = [*event.sections, _empty_section(_DIGEST + digest)]
    if isinstance(event, Joined):
        event, key = Left(event.worker, step=event.step, time=event.time), _JOINED + key
    return replace(event, key=key, sections=sections)


def _from_format_1(event: _Event) -> _Event:
    key, digest = event.key or "", ""
    if event.sections and event.sections[-1].name.startswith(_DIGEST):
        digest = event.sections.pop().name.removeprefix(_DIGEST)
    if isinstance(event, Left) and key.startswith(_JOINED):
        event = Joined(event.worker, step=event.step, time=event.time)
        key = key.removeprefix(_JOINED)
    event.key = key + BEFORE_DIGEST + digest if key else None
    return event


def check_format(version: int) -> None:
    if version > FORMAT:
        raise Conflict(
            f"This was stored in format {version}, and this release of Gradwire reads up to "
            f"format {FORMAT}. Nothing was changed; use a newer release."
        )

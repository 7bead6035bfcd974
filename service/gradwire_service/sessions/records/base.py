"""The two sorts of record in a journal: events, and images of a whole session."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, cast

import msgspec

from gradwire.protocol.layout import Array, Layout
from gradwire_service.sessions.arrays.vectors import (
    CODED_DELTAS,
    EXACT,
    FORM,
    SOLVER,
    VALUES,
    Vector,
)

if TYPE_CHECKING:
    from gradwire_service.sessions.records.full_history import History

Natural = Annotated[int, msgspec.Meta(ge=0)]
Amount = Annotated[float, msgspec.Meta(ge=0)]
NotFinite = Literal["NaN", "Infinity", "-Infinity"]


class Stored(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Frozen(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True, frozen=True):
    pass


class Section(msgspec.Struct, frozen=True, array_like=True):
    """Where one named array is: in the record's next `chunks`, or with none in its inline bytes."""

    name: str
    size: int
    digest: str
    chunks: int


class Image(Stored):
    """A whole session, with its arrays in the payload. Also the header of a snapshot."""

    shapes: list[tuple[str, tuple[int, ...]]]
    dtype: str
    ordered: bool
    settings: dict[str, Any]
    ledger: msgspec.Raw
    sections: list[Section] = []
    plugin_state: dict[str, str] = {}
    """With a plug-in's rule, a digest of the shapes in each slot."""
    cuts: tuple[int, ...] = ()
    """In a sharded session, the offsets at which its slices start, and then its size."""
    shard: int | None = None
    """In the image of one slice, which that is."""


class Event(Stored, tag_field="kind", tag=str.lower, kw_only=True, dict=True):
    """A fact about a session. `events.py` lists the kinds.

    It holds all that depends on a clock or that another CPU could round differently, so applying
    it gives the same bits anywhere. The fields are its header, and the rest is stored beside that.
    """

    step: int
    """The session's step once this is applied."""
    time: float
    key: str | None = None
    """The text of the caller's `RequestKey`."""
    sections: list[Section] = []
    code: str | None = None
    """The digest of any plug-in code that applying it runs."""
    not_finite: NotFinite | None = None
    """What its gradient's loss or its metric was, if that was sent and JSON cannot hold it."""
    follows: str | None = None
    """In a slice's journal, the session's commit that it is proposed to follow."""

    commit = ""
    """The id of the commit that holds it."""
    vector = cast(Vector | None, None)
    """A gradient, or new parameters."""
    arrays = cast(Mapping[str, Array], {})
    """Results that replay must take as they are, such as those from BLAS."""
    history = cast("History | None", None)
    """All of the history, if the event replaces that."""
    prepared = cast(object, None)
    """What `decide` has worked out already, so that `apply` need not. It is never stored."""

    def attach(self, stored: Mapping[str, Array], layout: Layout) -> None:
        """Take the bytes of each of its sections, as read from the store."""
        self.vector = Vector.stored_in(stored, layout)
        self.arrays = {
            name: array if name.startswith((CODED_DELTAS, SOLVER)) else array.view(layout.dtype)
            for name, array in stored.items()
            if name not in (VALUES, FORM, EXACT)
        }

    def list_sections(self, sections: list[Section]) -> None:
        self.sections = sections

"""The list of what a backup holds. A reader ignores the fields that it does not know."""

from collections.abc import Iterable
from typing import Annotated

import msgspec

from gradwire.protocol.errors import Invalid

FORMAT = 1

# A name and an id become part of a URL, so neither may be able to lead to another route.
Owner = Annotated[str, msgspec.Meta(pattern=r"\A(-|[A-Za-z0-9][A-Za-z0-9._-]{0,63})\Z")]
Id = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9._-]{0,127}\Z")]
Count = Annotated[int, msgspec.Meta(ge=0)]


class Place(msgspec.Struct, frozen=True):
    """Where a session is on a service."""

    owner: Owner | None
    """`-` is no name. None is the caller, whoever that is."""
    id: Id

    @property
    def place(self) -> "Place":
        return Place(self.owner, self.id)

    def __str__(self) -> str:
        return self.id if self.owner is None else f"{self.owner}/{self.id}"


class Position(msgspec.Struct, frozen=True):
    """Tells one commit of one session from any other. A description has these fields too."""

    step: Count
    stamp: str
    created_at: float
    updated_at: float


class Saved(Place, frozen=True):
    file: str
    bytes: Count
    sha256: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
    position: Position
    has_privacy: bool = False
    gradients_left_out: Count = 0


class Missing(Place, frozen=True):
    """A session that the service listed, but could not give."""

    cause: str


class _Version(msgspec.Struct):
    gradwire_backup: Annotated[int, msgspec.Meta(ge=1)]


class Manifest(_Version):
    release: str
    began_at: str
    sessions: list[Saved]
    missing: list[Missing]

    def to_json(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self))

    @staticmethod
    def read(text: bytes, name: str) -> "Manifest":
        try:
            if (version := msgspec.json.decode(text, type=_Version).gradwire_backup) > FORMAT:
                cause = f"it is in format {version}, which needs a newer release of Gradwire"
                raise ValueError(cause)
            manifest = msgspec.json.decode(text, type=Manifest)
            if twice := first_repeated(each.place for each in manifest.sessions):
                raise ValueError(f"it lists {twice} twice")
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise Invalid(f"The manifest of {name} cannot be read: {error}.") from None
        return manifest


def first_repeated(places: Iterable[Place]) -> Place | None:
    seen = set[Place]()
    for place in places:
        if place in seen:
            return place
        seen.add(place)
    return None

"""Which sessions of a backup are to be restored, and under which names."""

import re
from typing import NamedTuple

from gradwire.protocol.errors import Conflict, Invalid, NotFound, quoted, suggestion
from gradwire_service.api.names import NAME_PATTERN, NO_NAME
from gradwire_service.cli.backup.manifest import Manifest, Missing, Place, Saved, first_repeated

_NAME = rf"\s*({NAME_PATTERN}|{NO_NAME})\s*"
_MOVE = re.compile(f"{_NAME}={_NAME}").fullmatch


class Selection(NamedTuple):
    sessions: dict[Place, Saved]
    """By the place that each is to have."""
    missing: list[Missing]
    """Those that were asked for, and that the backup could not take."""


def choose(manifest: Manifest, only: list[str], moves: list[str]) -> Selection:
    everything = [*manifest.sessions, *manifest.missing]
    words = {word for each in everything for word in _words_for(each)}
    wanted = {word.strip() for word in only}
    for word in sorted(wanted - words):
        nearest = suggestion(word, sorted(words)) if words else "it is empty."
        raise NotFound(f"The backup has no {quoted(word)}; {nearest}")

    def is_wanted(place: Place) -> bool:
        return not wanted or not wanted.isdisjoint(_words_for(place))

    names = _new_names(moves, {each.owner for each in everything})
    chosen = [saved for saved in manifest.sessions if is_wanted(saved)]
    places = [Place(names.get(saved.owner, saved.owner), saved.id) for saved in chosen]
    if twice := first_repeated(places):
        raise Conflict(f"--move would make two sessions {twice}. Choose between them with --only.")
    missing = [each for each in manifest.missing if is_wanted(each)]
    return Selection(dict(zip(places, chosen, strict=True)), missing)


def _words_for(place: Place) -> tuple[str, ...]:
    return (str(place), place.owner) if place.owner else (place.id,)


def _new_names(moves: list[str], owners: set[str | None]) -> dict[str | None, str]:
    if moves and None in owners:
        raise Invalid(
            "This backup was taken with --own, so it has no names to move. Its sessions go to "
            "whoever restores it, or to the name in a URL that ends with /owners/NAME."
        )
    names: dict[str | None, str] = {}
    for move in moves:
        if not (match := _MOVE(move)):
            raise Invalid(f"--move {quoted(move)} is not OLD=NEW, as in vision=speech or -=vision.")
        old, new = match.groups()
        if old not in owners:
            raise NotFound(f"--move names {quoted(old)}, which has no session in the backup.")
        if names.setdefault(old, new) != new:
            raise Invalid(f"--move gives {quoted(old)} two new names.")
    return names

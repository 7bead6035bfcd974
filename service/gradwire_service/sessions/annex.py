"""The part of a ledger for which format 1 has no fields.

A snapshot stores it as one JSON text among the ledger's `keys`. Release 0.1.0 takes that for a key
that nobody sends, so it can still serve the session, and nothing breaks if it drops the text.
"""

from typing import Any

import msgspec

from gradwire_service.sessions.lineage import Lineage
from gradwire_service.sessions.repeats import Repeats
from gradwire_service.sessions.roll import Roll


class Team(msgspec.Struct):
    """The workers from one start of a run until all of them have left."""

    formed_at: int = 0
    """The session's step at that start."""
    former: set[str] = set()
    """The members of earlier teams that have not come back. They hold no place in this one."""
    newcomers: dict[str, int] = {}
    """The step at which each joined, for those that have had no gradient used since."""
    left_at: int | None = None
    """The step at which a worker last left."""
    regrouping_since: float | None = None
    """When the last of a round's workers left or restarted, if some are back and some are not."""


class Annex(msgspec.Struct):
    repeats: Repeats = msgspec.field(default_factory=Repeats)
    lineage: Lineage = msgspec.field(default_factory=Lineage)
    team: Team = msgspec.field(default_factory=Team)
    copied_settings: dict[str, Any] | None = None
    """Those that a fork or an import began with, if they are not its source's at creation."""
    skipped_reports: list[tuple[int, int]] = []
    """The latest ranges of `report` numbers that a later one overtook. They may still come."""
    history_lag: int = 0
    """The session's step less the history's, which a checkpoint can set back or forward."""
    roll: Roll = msgspec.field(default_factory=Roll)

    @classmethod
    def among(cls, keys: list[str]) -> tuple["Annex", list[str]]:
        """The annex, and the keys that are real ones. Those start with a route's name."""
        if keys and keys[0].startswith("{"):
            return msgspec.json.decode(keys[0], type=cls), keys[1:]
        return cls(), keys

    @property
    def text(self) -> str:
        fields = msgspec.structs.asdict(self)
        used = {name: value for name, value in fields.items() if value != _UNUSED.get(name, ...)}
        return msgspec.json.encode(used).decode()


_UNUSED = {"history_lag": 0, "roll": Roll()}
"""Most sessions never set these, and do not store them."""

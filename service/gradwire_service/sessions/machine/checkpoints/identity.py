"""What a session knows of its callers and commits, which a copy leaves behind and a backup keeps.

With it, an import is the same session at an earlier commit, as after a store went back to a dump.
So a caller that is at that commit goes on, a resend counts once, and one who is ahead is told.
"""

import re
from typing import Any

import msgspec
from msgspec import field
from msgspec.structs import asdict, replace

from gradwire.protocol.errors import Invalid
from gradwire_service.sessions.config.limits import Limits
from gradwire_service.sessions.config.settings import Settings
from gradwire_service.sessions.machine.checkpoints.metadata import LARGEST_COUNT, largest_count
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.records.base import Natural, NotFinite
from gradwire_service.sessions.records.history import Point
from gradwire_service.sessions.records.ledger import Pause
from gradwire_service.sessions.records.lineage import Lineage
from gradwire_service.sessions.records.repeats import Repeats
from gradwire_service.sessions.records.team import Roll, Team

_IS_STAMP = re.compile("[0-9a-f]{16}").fullmatch


class Identity(msgspec.Struct, omit_defaults=True):
    """The fields of a ledger that a checkpoint's own leaves out. Session tokens are not here."""

    repeats: Repeats = field(default_factory=Repeats)
    lineage: Lineage = field(default_factory=Lineage)
    team: Team = field(default_factory=Team)
    roll: Roll = field(default_factory=Roll)
    copied_settings: dict[str, Any] | None = None
    skipped_reports: list[tuple[Natural, Natural]] = field(default_factory=list)
    kept_reports: dict[str, Point] = field(default_factory=dict)
    not_finite_in_window: NotFinite | None = None
    stepped_at: float | None = None
    pause: Pause | None = None

    in_round: Natural = 0
    """How many gradients the file lacks because their round was open."""
    awaiting_noise: Natural = 0
    """And how many because they were accumulating in a session with privacy."""


_OF_THE_LEDGER = Identity.__struct_fields__[:-2]


def metadata_of(state: State) -> dict[str, str]:
    ledger = state.ledger
    identity = Identity(**{name: getattr(ledger, name) for name in _OF_THE_LEDGER})
    identity.in_round = len(ledger.round)
    if state.setup.privacy:
        identity.repeats = _without_digests(ledger.repeats)
        identity.awaiting_noise = ledger.window.count
    return {"identity": msgspec.json.encode(identity).decode()}


def read(text: str) -> Identity:
    try:
        identity = msgspec.json.decode(text, type=Identity)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise Invalid(f"The checkpoint's identity cannot be read: {error}.") from None
    if largest_count(replace(identity, copied_settings=None)) > LARGEST_COUNT:
        raise Invalid("The checkpoint's identity has a count that is out of range.")
    return identity


def put_back(state: State, identity: Identity, limits: Limits) -> State:
    """`state` is the file's. It is left with no stamps if its callers must hear of lost data."""
    setup, fields = state.setup, asdict(identity)
    ledger = replace(state.ledger, **{name: fields[name] for name in _OF_THE_LEDGER})
    stamps = [*ledger.stamps, *ledger.first_stamps]
    if len(ledger.stamps) > ledger.step + 1 or not all(map(_IS_STAMP, stamps)):
        raise Invalid("The checkpoint's ledger has stamps that no session gave out.")
    if max(ledger.lost_at, ledger.replaced_at) > ledger.step:
        raise Invalid("The checkpoint's ledger tells of a change that is ahead of its step.")
    limits.check("max_workers", len(ledger.members), "The number of workers")
    if copied := ledger.copied_settings:
        ledger.copied_settings = setup.with_settings(Settings.read(copied)).stored_settings
    if identity.awaiting_noise:  # Their senders were told that they count.
        ledger.stamps, ledger.lost_at = [], ledger.step
    if setup.privacy and setup.mode:  # The file has no members, so a resend must count as late.
        ledger.team, ledger.roll, ledger.first_heard_at = Team(ledger.step), Roll(), None
        ledger.replaced_at = ledger.step
    team, members = ledger.team, ledger.members
    newcomers = {name: step for name, step in team.newcomers.items() if name in members}
    ledger.team = replace(team, former=team.former & members.keys(), newcomers=newcomers)
    return state._replace(ledger=ledger)


def _without_digests(repeats: Repeats) -> Repeats:
    """A step's digest is a hash of its gradient."""
    return Repeats(
        {
            route: {key: replace(first, digest="") for key, first in replies.items()}
            for route, replies in repeats.by_route.items()
        }
    )

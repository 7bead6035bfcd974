"""Restores a backup. Each session is made whole or not at all, so a second run finishes it."""

from collections import Counter
from contextlib import suppress
from functools import partial

import msgspec

from gradwire.protocol.errors import Conflict, Forbidden, GradwireError, Invalid, LostData, NotFound
from gradwire_service.api.names import NO_NAME
from gradwire_service.cli.backup.archive import Archive
from gradwire_service.cli.backup.manifest import Place, Position, Saved
from gradwire_service.cli.backup.remote import NoRoom, Remote
from gradwire_service.cli.backup.report import Failure, Report, Success, counted, note
from gradwire_service.cli.backup.selection import Selection


class _Exists(Conflict):
    """Another session has the id, or this one has moved on."""


_FAILURES: dict[type[GradwireError], Failure] = {_Exists: "exists", NoRoom: "no room"}


def check(archive: Archive, chosen: Selection, report: Report) -> None:
    for place, saved in chosen.sessions.items():
        try:
            archive.verify(saved)
        except Invalid as error:
            report.failed(place, "failed", error.detail)
        else:
            report.succeeded(place, "whole", saved.position.step)
    _report_missing(chosen, report)


def restore(
    remote: Remote, archive: Archive, chosen: Selection, replace: bool, report: Report
) -> None:
    owners = Counter(place.owner for place in chosen.sessions)
    for owner in owners or [None]:
        _require_access(remote, owner)
    _warn_of_unseen(remote, owners)
    for place, saved in chosen.sessions.items():
        try:
            result, step = _restore_one(remote, archive, place, saved, replace)
        except GradwireError as error:
            remote.raise_unless_one_session_failed(place, error)
            report.failed(place, _FAILURES.get(type(error), "failed"), error.detail)
            continue
        report.succeeded(place, result, step)
        if saved.has_privacy and result == "restored":
            note(f"The epsilon of {place} leaves out whatever it spent after the backup.")
    _report_missing(chosen, report)


def _restore_one(
    remote: Remote, archive: Archive, place: Place, saved: Saved, replace: bool
) -> tuple[Success, int]:
    """Returns what was done, and the step that goes with it."""

    def upload(key: str | None) -> None:
        archive.verify(saved)
        remote.upload(place, saved.bytes, partial(archive.pieces, saved), key)

    step = saved.position.step
    if replace and _exists(remote, place):
        try:
            upload(None)
        except Conflict as error:
            raise Conflict(f"{error.detail} {_way_to_replace(remote, place)}") from None
        return "replaced", step
    live = remote.describe(place)
    if not live or msgspec.convert(live, Position) != saved.position:
        try:
            # The session remembers this key, so a later run knows its own work, even once trained.
            upload(f"restore-{saved.sha256[:32]}")
        except Conflict:
            if not (live := remote.describe(place)):
                raise
            steps = f"It is at step {live['step']}, and the backup at {step}."
            if live["step"] == step:
                steps = f"It is at the backup's step, {step}, but is another run or has changed."
            raise _Exists(f"{steps} To put it back, add --replace.") from None
    if not live:
        return "restored", step
    if not remote.is_readable(place):
        raise Conflict("It exists, but cannot be read. Delete it, and run this again.")
    return "already there", live["step"]


def _way_to_replace(remote: Remote, place: Place) -> str:
    with suppress(Conflict, LostData):  # It cannot be read.
        if (remote.describe(place) or {}).get("privacy"):
            return (
                "Deleting it would discard its record of privacy spent, which the backup's "
                "session would not show. Fork it first, to keep that record."
            )
    return "To replace it, delete it and run this again."


def _exists(remote: Remote, place: Place) -> bool:
    try:
        return remote.describe(place) is not None
    except LostData:
        return True


def _require_access(remote: Remote, owner: str | None) -> None:
    """Raise unless the caller reaches this owner, so that a wrong token restores nothing."""
    if owner is None:
        return remote.reach(None)
    remote.require_plain_url("Leave that out, and choose names with --only and --move.")
    try:
        return remote.reach(owner)
    except (Forbidden, NotFound):  # Release 0.1.0 has no /owners.
        remote.reach(None)  # The cause may be another, such as the host's name.
    whose = "no name" if owner == NO_NAME else owner
    raise Forbidden(
        f"The backup has sessions of {whose}, which this caller cannot reach, so nothing was "
        "restored. Use an admin's token, on a service that has tokens. Or leave them out with "
        f"--only, or give them to your own name with --move {owner}=NAME, where no name is -."
    )


def _warn_of_unseen(remote: Remote, owners: Counter[str | None]) -> None:
    try:
        names = remote.names() if owners.keys() - {None} else []
    except (Forbidden, NotFound):  # Then the caller is no admin, and restores only its own.
        return
    for owner, count in owners.items():
        if names and owner not in names:
            whose = "no name" if owner == NO_NAME else f"{owner}, which has no token here"
            note(
                f"Only an admin will see the {counted(count, 'session')} of {whose}. "
                "To hand them over, use gradwire reassign."
            )


def _report_missing(chosen: Selection, report: Report) -> None:
    for missing in chosen.missing:
        report.failed(missing, "not in the backup", missing.cause)

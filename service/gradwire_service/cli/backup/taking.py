"""Takes a backup of a service whose sessions may train, come and go meanwhile."""

import json
from datetime import UTC, datetime
from typing import Any, BinaryIO

import msgspec

from gradwire.protocol import safetensors
from gradwire.protocol.errors import Forbidden, GradwireError, NotFound
from gradwire.protocol.safetensors_header import read_header
from gradwire.version import __version__
from gradwire_service.cli import text
from gradwire_service.cli.backup.destinations import Destination
from gradwire_service.cli.backup.manifest import FORMAT, Manifest, Missing, Place, Position, Saved
from gradwire_service.cli.backup.remote import Remote
from gradwire_service.cli.backup.report import counted, note

_PASSES = 3
_OWN = "To back up only your own sessions, add --own."


def take(remote: Remote, destination: Destination, own: bool) -> Manifest:
    """Each checkpoint is of one commit. Different sessions are taken at different moments.

    The service is listed again after each pass. That finds the sessions that were made or given to
    another name meanwhile, and shows whether one that was not found has really gone.
    """
    manifest = Manifest(FORMAT, __version__, datetime.now(UTC).isoformat("T", "seconds"), [], [])
    settled, not_found = set[Place](), dict[Place, str]()
    waiting = _first_list(remote, own)
    for _ in range(_PASSES):
        for place in waiting:
            try:
                remote.download(place, destination.scratch)
            except NotFound as error:
                not_found[place] = error.detail
                continue
            except GradwireError as error:
                remote.raise_unless_one_session_failed(place, error)
                manifest.missing.append(Missing(place.owner, place.id, error.detail))
            else:
                manifest.sessions.append(_save(place, destination))
            settled.add(place)
        if not (waiting := [place for place in remote.places(own) if place not in settled]):
            break
    for place, cause in not_found.items():
        if place in waiting:
            cause = f"It is listed, but its checkpoint is not found. {cause}"
            manifest.missing.append(Missing(place.owner, place.id, cause))
        elif place not in settled:
            note(f"{place} was deleted, expired or was moved during the backup.")
    return manifest


def document(manifest: Manifest, path: str) -> dict[str, Any]:
    lists = {"sessions": manifest.sessions, "missing": manifest.missing}
    return {"path": path, **msgspec.to_builtins(lists)}


def conclude(manifest: Manifest, path: str) -> None:
    for saved in manifest.sessions:
        if left_out := saved.gradients_left_out:
            note(f"{saved} is saved without {counted(left_out, 'gradient')} awaiting an update.")
    for missing in manifest.missing:
        note(f"{missing} is not saved. {missing.cause}")
    size = text.size(sum(saved.bytes for saved in manifest.sessions))
    saved_count = counted(len(manifest.sessions), "session")
    if manifest.missing:
        raise GradwireError(
            f"The backup is incomplete: {path} has {saved_count}, "
            f"and lacks {len(manifest.missing):,}."
        )
    note(f"Saved {saved_count}, {size}.")


def _first_list(remote: Remote, own: bool) -> list[Place]:
    if own:
        return remote.places(own)
    remote.require_plain_url(f"Leave that out. {_OWN}")
    try:
        return remote.places(own)
    except Forbidden as error:
        remote.reach(None)  # The cause may be another, such as the host's name.
        raise Forbidden(f"{error.detail} {_OWN}") from None
    except NotFound:
        raise GradwireError(
            "This service cannot list all sessions, as release 0.1.0 cannot. Add --own, and if it "
            "has tokens, take a backup with each name's."
        ) from None


def _save(place: Place, destination: Destination) -> Saved:
    metadata = _metadata(destination.scratch)
    ledger, settings = json.loads(metadata["ledger"]), json.loads(metadata["settings"])
    # Release 0.1.0 writes no identity.
    identity = json.loads(metadata.get("identity", "{}"))
    in_round = identity.get("in_round", len(ledger.get("round", ())))
    times = ledger["created_at"], ledger["updated_at"]
    return Saved(
        place.owner,
        place.id,
        *destination.writer.add(place, destination.scratch),
        position=Position(ledger.get("step", 0), ledger["stamps"][-1], *times),
        has_privacy=bool(settings.get("privacy")),
        gradients_left_out=in_round + identity.get("awaiting_noise", 0),
    )


def _metadata(checkpoint: BinaryIO) -> dict[str, str]:
    checkpoint.seek(0)
    return read_header(checkpoint.read(safetensors.header_size(checkpoint.read(8)))).metadata

"""What the readers of a backup must do with any bytes: give a right result, or refuse.

test_backup_reader.py checks these on damaged files, and fuzz.py with atheris.
"""

import hashlib
import io
import zipfile

import msgspec

from gradwire.protocol.errors import Refused
from gradwire_service.cli.backup import selection
from gradwire_service.cli.backup.archive import Archive, Writer
from gradwire_service.cli.backup.manifest import FORMAT, Manifest, Missing, Place, Position, Saved
from gradwire_service.sessions.machine import checkpoints, lifecycle, views
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.replica.room.footprints import Lists
from tests.operations.properties import LIMITS, or_refusal

CONTENTS = {Place("-", "run"): b"first", Place("vision", "Run."): b"second"}


def sample():
    writer, position = Writer(file := io.BytesIO()), Position(1, "0" * 16, 1.5, 2.5)
    sessions = [
        Saved(place.owner, place.id, *writer.add(place, io.BytesIO(content)), position)
        for place, content in CONTENTS.items()
    ]
    writer.finish(Manifest(FORMAT, "0", "now", sessions, [Missing("speech", "lost", "Damaged.")]))
    return file.getvalue()


def with_manifest(text):
    with (
        zipfile.ZipFile(io.BytesIO(sample())) as old,
        zipfile.ZipFile(file := io.BytesIO(), "w") as new,
    ):
        for name in old.namelist():
            new.writestr(name, text if name == "manifest.json" else old.read(name))
    return file.getvalue()


def manifest_text():
    return zipfile.ZipFile(io.BytesIO(sample())).read("manifest.json")


def check_backup(data):
    """Returns the content of each session that passed."""
    passed = {}
    if archive := or_refusal(Archive, io.BytesIO(data), "b.zip"):
        for place, saved in selection.choose(archive.manifest, [], []).sessions.items():
            try:
                archive.verify(saved)
            except Refused:
                continue
            passed[place] = b"".join(archive.pieces(saved))
            assert hashlib.sha256(passed[place]).hexdigest() == saved.sha256
            assert not {"/", "?", "\n"} & set(f"{place.owner}{place.id}")
    return passed


def check_identity(data):
    """A checkpoint that is taken as the same session can be shown, stored and taken again."""
    if (state := or_refusal(_restore, data)) is not None:
        msgspec.json.encode(views.describe(state, 0))
        Lists.of(State.of(state.image()))
        again = _restore(b"".join(checkpoints.write(state, None, with_identity=True)))
        assert again.ledger.stamps == state.ledger.stamps
    return state


def _restore(data):
    checkpoint = checkpoints.Checkpoint(memoryview(data), LIMITS)
    state, _ = lifecycle.imported(checkpoint, with_identity=True)
    return lifecycle.as_same_session(state, "0" * 16, 2e9)

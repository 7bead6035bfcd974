"""A backup that is cut short, damaged, edited or no backup at all is refused with its cause."""

import gzip
import io
import json

import pytest

from gradwire.protocol import safetensors
from gradwire.protocol.errors import Invalid
from gradwire_service.cli.backup.archive import Archive
from gradwire_service.sessions.machine import checkpoints
from tests.machine.journal import created
from tests.operations.backups import (
    CONTENTS,
    check_backup,
    check_identity,
    manifest_text,
    sample,
    with_manifest,
)


def edited(old, new):
    assert old in manifest_text()
    return with_manifest(manifest_text().replace(old, new))


def test_no_shorter_file_passes_and_no_changed_byte_gives_other_content():
    whole = sample()
    assert check_backup(whole) == CONTENTS
    for place in range(len(whole)):
        assert check_backup(whole[:place]) == {}
        for mask in (0x01, 0xFF):
            changed = whole[:place] + bytes([whole[place] ^ mask]) + whole[place + 1 :]
            assert check_backup(changed).items() <= CONTENTS.items()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (lambda: b"", "is empty"),
        (lambda: sample()[:-30], "cut short"),
        (lambda: gzip.compress(sample()), "compressed"),
        (lambda: b"REDIS0010" + bytes(99), "store's own file"),
        (lambda: b"".join(safetensors.dump({}, {"a": "b"})), "gradwire import"),
        (lambda: with_manifest(b'{"name": "an extension"}'), "gradwire_backup"),
        (lambda: with_manifest(b'{"gradwire_backup": 2}'), "format 2, which needs a newer"),
        (lambda: edited(b'"vision"', b'"../v1"'), "owner"),
        (lambda: edited(b'"run"', b'"run\\n"'), "id"),
        (lambda: edited(b'"vision",\n      "id": "Run."', b'"-", "id": "run"'), "-/run twice"),
    ],
)
def test_a_file_that_is_no_backup_is_refused_with_the_cause(data, cause):
    with pytest.raises(Invalid, match=cause):
        Archive(io.BytesIO(data()), "b.zip")


def test_a_field_that_a_later_release_adds_is_ignored():
    assert check_backup(edited(b'"release"', b'"later": [], "release"')) == CONTENTS


@pytest.mark.parametrize(
    ("ledger", "identity", "is_taken"),
    [
        ({}, {"team": {"former": ["nobody"], "newcomers": {"nobody": 0}}}, True),
        ({"stamps": [], "created_at": 1e300, "updated_at": 1e300}, {}, True),
        ({"stamps": ["not a stamp"]}, {}, False),
        ({"stamps": ["0" * 16] * 2}, {}, False),
        ({"lost_at": 1}, {}, False),
        ({}, {"lineage": {"stop": 2**60}}, False),
        ({}, {"copied_settings": {"optimizer": "nothing"}}, False),
        ({}, [], False),
    ],
    ids=str,
)
def test_an_edited_identity_is_refused_or_made_sound(ledger, identity, is_taken):
    state = created(workers={"mode": "sync", "count": 2})
    arrays, metadata = safetensors.load(b"".join(checkpoints.write(state)))
    ledger = json.loads(metadata["ledger"]) | {"stamps": ["1" * 16]} | ledger
    metadata |= {"ledger": json.dumps(ledger), "identity": json.dumps(identity)}
    restored = check_identity(b"".join(safetensors.dump(arrays, metadata)))
    assert (restored is not None) == is_taken
    if restored:
        assert restored.ledger.updated_at <= 2e9 and not restored.ledger.team.former

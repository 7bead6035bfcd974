"""Backups that overlap, as cron starts them, never take each other's files."""

import errno
import os
import time
import zipfile

import pytest

from gradwire.protocol.errors import Conflict
from gradwire_service.cli.backup.destinations import opened
from gradwire_service.cli.backup.manifest import FORMAT, Manifest, Missing


def finish(destination, mark, missing=()):
    return destination.finish(Manifest(FORMAT, mark, "", [], list(missing)))


def mark_of(path):
    with zipfile.ZipFile(path) as archive:
        return Manifest.read(archive.read("manifest.json"), str(path)).release


@pytest.mark.parametrize("has_links", [True, False])
@pytest.mark.parametrize("missing", [[], [Missing("ada", "run", "It is damaged.")]])
def test_backups_of_one_second_each_get_a_file(tmp_path, monkeypatch, missing, has_links):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    moment = time.gmtime()
    monkeypatch.setattr(time, "gmtime", lambda: moment)
    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    with opened(str(tmp_path), force=False) as first, opened(str(tmp_path), force=True) as second:
        paths = [finish(first, "a", missing), finish(second, "b", missing)]
    with opened(str(tmp_path), force=False) as third:
        paths.append(finish(third, "c", missing))
    assert sorted(map(str, tmp_path.iterdir())) == paths
    assert list(map(mark_of, paths)) == ["a", "b", "c"]
    assert all(path.endswith(".incomplete.zip") == bool(missing) for path in paths)


def test_a_file_that_appears_meanwhile_is_not_replaced(tmp_path):
    with opened(str(path := tmp_path / "nightly.zip"), force=False) as destination:
        path.write_text("Another backup")
        with pytest.raises(Conflict, match="--force"):
            finish(destination, "a")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["Another backup"]

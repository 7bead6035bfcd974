"""Where a backup goes. A file gets its name only once it is whole, and on the disk."""

import itertools
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

from gradwire.protocol.errors import Conflict, Invalid
from gradwire_service.cli.backup.archive import PIPE, Writer
from gradwire_service.cli.backup.manifest import Manifest
from gradwire_service.cli.drafts import name_if_free

__all__ = ["PIPE", "Destination", "opened"]


class Destination:
    """Standard output, as it is. `scratch` holds one checkpoint, until that is known whole."""

    def __init__(self, file: BinaryIO, scratch: BinaryIO) -> None:
        self._file, self.scratch, self.writer = file, scratch, Writer(file)

    def finish(self, manifest: Manifest) -> str:
        """Returns where the backup is."""
        self.writer.finish(manifest)
        self._file.flush()
        return "standard output"


class _Target(NamedTuple):
    path: Path
    is_dated: bool
    """The user gave a folder, and wants a new file in it."""
    force: bool


class _File(Destination):
    def __init__(self, file: BinaryIO, scratch: BinaryIO, draft: Path, target: _Target) -> None:
        super().__init__(file, scratch)
        self._draft, self._target = draft, target

    def finish(self, manifest: Manifest) -> str:
        super().finish(manifest)
        os.fsync(self._file.fileno())
        self._file.close()
        final = self._name_draft(manifest)
        _sync_folder(self._draft.parent)
        return str(final)

    def _name_draft(self, manifest: Manifest) -> Path:
        """Another backup may have taken the name since this one began."""
        final = self._target.path
        # The last backup may have the only good copy of the missing sessions.
        ending = ".incomplete" * bool(manifest.missing) + final.suffix
        stem, final = final.stem, final.with_name(final.stem + ending)
        if self._target.is_dated:
            numbers = itertools.count(2)
            while not name_if_free(self._draft, final):
                final = final.with_name(f"{stem}_{next(numbers)}{ending}")
        elif not name_if_free(self._draft, final.resolve()):
            if not (manifest.missing or self._target.force):
                raise _exists(final)
            if not (manifest.missing or manifest.sessions):
                raise Conflict(
                    f"The service has no sessions, so {final} was not replaced. If its store came "
                    "back empty, restore that file. Otherwise, give another name."
                )
            self._draft.replace(final.resolve())
        return final


class _Pipe:
    """Hides `seek`, since going back in a file that the shell opened with >> would not work."""

    def __init__(self, file: BinaryIO) -> None:
        self.write, self.flush = file.write, file.flush


@contextmanager
def opened(path: str, force: bool) -> Iterator[Destination]:
    """However the block ends, it leaves no draft, unless the process is killed outright."""
    with ExitStack() as stack:
        if path == PIPE:
            if sys.stdout.isatty():
                raise Invalid("`-` needs a pipe, or a redirection to a file.")
            scratch = cast(BinaryIO, stack.enter_context(tempfile.TemporaryFile()))
            destination = Destination(cast(BinaryIO, _Pipe(sys.stdout.buffer)), scratch)
        else:
            destination = _draft_for(_target(path, force), stack)
        stack.callback(destination.writer.close)
        yield destination


def _target(given: str, force: bool) -> _Target:
    if is_dated := (path := Path(given)).is_dir() or given.endswith(("/", os.sep)):
        path /= time.strftime("gradwire-%Y%m%dT%H%M%SZ.zip", time.gmtime())
    elif path.exists() and not path.is_file():
        raise Invalid(f"{path} is not a regular file. Give `-` to write to a pipe.")
    elif path.exists() and not force:
        raise _exists(path)
    return _Target(path, is_dated, force)


def _exists(path: Path) -> Conflict:
    return Conflict(f"{path} exists. Give another name or a folder, or --force to replace it.")


def _draft_for(target: _Target, stack: ExitStack) -> Destination:
    final = target.path
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    stack.callback(signal.signal, signal.SIGTERM, before)
    folder = final.resolve().parent
    try:
        descriptor, name = tempfile.mkstemp(".part", ".gradwire-", folder)  # For its owner alone.
    except OSError as error:
        error.filename = final.parent  # Report the user's path, and not the draft's.
        raise
    stack.callback(Path(name).unlink, missing_ok=True)
    file = stack.enter_context(os.fdopen(descriptor, "wb"))
    scratch = stack.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
    return _File(file, cast(BinaryIO, scratch), Path(name), target)


def _sync_folder(folder: Path) -> None:
    """Or a power cut could undo the renaming. Windows and some file systems cannot do this."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

"""Where a backup goes. A file gets its name only once it is whole, and on the disk."""

import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, cast

from gradwire.protocol.errors import Conflict, Invalid
from gradwire_service.cli.backup.archive import PIPE, Writer
from gradwire_service.cli.backup.manifest import Manifest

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


class _File(Destination):
    def __init__(self, file: BinaryIO, scratch: BinaryIO, draft: Path, final: Path) -> None:
        super().__init__(file, scratch)
        self._draft, self._final = draft, final

    def finish(self, manifest: Manifest) -> str:
        super().finish(manifest)
        os.fsync(self._file.fileno())
        self._file.close()
        final = self._final
        if manifest.missing:  # The last backup may have the only good copy of those sessions.
            final = final.with_name(f"{final.stem}.incomplete{final.suffix}")
        elif final.exists() and not manifest.sessions:
            raise Conflict(
                f"The service has no sessions, so {final} was not replaced. If its store came back "
                "empty, restore that file. Otherwise, give another name."
            )
        self._draft.replace(final.resolve())
        _sync_folder(self._draft.parent)
        return str(final)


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
            destination = _draft_for(_final(path, force), stack)
        stack.callback(destination.writer.close)
        yield destination


def _final(given: str, force: bool) -> Path:
    if (path := Path(given)).is_dir() or given.endswith(("/", os.sep)):
        path /= time.strftime("gradwire-%Y%m%dT%H%M%SZ.zip", time.gmtime())
    if path.exists() and not path.is_file():
        raise Invalid(f"{path} is not a regular file. Give `-` to write to a pipe.")
    if path.exists() and not force:
        raise Conflict(f"{path} exists. Give another name or a folder, or --force to replace it.")
    return path


def _draft_for(final: Path, stack: ExitStack) -> Destination:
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
    return _File(file, cast(BinaryIO, scratch), Path(name), final)


def _sync_folder(folder: Path) -> None:
    """Or a power cut could undo the renaming. Windows and some file systems cannot do this."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

"""Notifications between the processes that share a folder: each reads a named pipe in it."""

import asyncio
import errno
import os
import secrets
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..journal import SessionKey
from ..stored import key_text, parse_key

_PIPE_BYTES = 1 << 20
_MAYBE_FULL_BYTES = 3 << 10
"""A pipe may hold only 4 KiB. With this much unread, it may have been full and dropped a write."""


class Wakeups:
    """Where there are no named pipes, as on Windows, a folder serves one process."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._own = folder / f"{secrets.token_hex(8)}.wake"
        self._pipe: int | None = None

    def start(self, on_wake: Callable[[SessionKey | None], None]) -> None:
        if sys.platform == "win32":
            return
        # Other processes remove any *.wake that has no reader, so open it under another name first.
        unnamed = self._own.with_suffix(".new")
        try:
            os.mkfifo(unnamed, 0o600)
        except OSError:
            return
        self._pipe = os.open(unnamed, os.O_RDWR | os.O_NONBLOCK)
        unnamed.rename(self._own)
        asyncio.get_running_loop().add_reader(self._pipe, _receive, self._pipe, on_wake)

    def stop(self) -> None:
        if self._pipe is not None:
            asyncio.get_running_loop().remove_reader(self._pipe)
            self._own.unlink(missing_ok=True)
            os.close(self._pipe)
            self._pipe = None

    def notify(self, key: SessionKey) -> None:
        for pipe in self._folder.glob("*.wake"):
            if pipe != self._own:
                with suppress(OSError):
                    _write(pipe, f"{key_text(key)}\n".encode())


def _write(path: Path, line: bytes) -> None:
    try:
        pipe = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
    except OSError as error:
        if error.errno == errno.ENXIO:  # Its process was killed.
            path.unlink()
        return
    try:
        os.write(pipe, line)
    finally:
        os.close(pipe)


def _receive(pipe: int, on_wake: Callable[[SessionKey | None], None]) -> None:
    lines = os.read(pipe, _PIPE_BYTES)
    if len(lines) >= _MAYBE_FULL_BYTES:
        on_wake(None)
        return
    for line in dict.fromkeys(lines.decode().splitlines()):
        on_wake(parse_key(line))

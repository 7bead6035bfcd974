"""SIGHUP, which asks for a reload and never ends a process. Windows has no such signal."""

import errno
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path


def hold() -> None:
    """Keep SIGHUP pending until `receive`, here and in the threads and processes started from here.

    A handler would not do: a new worker loses it, and could be killed while it starts.
    """
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})


def handle(handler: Callable[[], None] | None) -> None:
    """Set the handler, even where `nohup` has had the signal ignored. With None, ignore it."""
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, (lambda *_: handler()) if handler else signal.SIG_IGN)


def receive() -> None:
    """Let SIGHUP in through the calling thread. The handler still runs on the main one."""
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGHUP})


def leave_closed_terminal() -> None:
    """Discard output that a closed terminal would refuse. Starting a worker fails on that error."""
    for descriptor in (1, 2):
        try:
            os.get_terminal_size(descriptor)
        except OSError as error:
            if error.errno in (errno.EIO, errno.ENXIO):
                with Path(os.devnull).open("wb") as nowhere:
                    os.dup2(nowhere.fileno(), descriptor)

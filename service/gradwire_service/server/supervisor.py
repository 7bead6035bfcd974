"""With --workers, the process that starts the serving ones and replaces those that die."""

import os
import signal
import socket
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import uvicorn
from uvicorn.config import STARTUP_FAILURE
from uvicorn.supervisors import Multiprocess

from gradwire.protocol.errors import GradwireError
from gradwire_service.api.middleware.metrics import SHARED_FOLDER
from gradwire_service.server.reloading import Reloader
from gradwire_service.server.watched import Watched


class _Supervisor(Multiprocess):
    def keep_subprocess_alive(self) -> None:
        # uvicorn keeps the worker's end of the ping pipe open in this process too. If the worker
        # dies during a ping, that blocks both its replacement and SIGTERM for the whole timeout.
        for worker in self.processes:
            worker.child_conn.close()
        super().keep_subprocess_alive()

    def handle_hup(self) -> None:
        """Pass it on. uvicorn would restart the workers, and so drop their connections."""
        if sys.platform != "win32" and not self.should_exit.is_set():
            for pid in filter(None, [worker.pid for worker in self.processes]):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGHUP)


def supervise(
    settings: uvicorn.Config, listener: socket.socket, watched: Sequence[Watched[Any]]
) -> None:
    with tempfile.TemporaryDirectory(prefix="gradwire-metrics-") as os.environ[SHARED_FOLDER]:
        supervisor = _Supervisor(settings, [listener])
        with Reloader(dict.fromkeys(watched)).running(supervisor.handle_hup):
            supervisor.run()
    if any(worker.exitcode == STARTUP_FAILURE for worker in supervisor.processes):
        raise GradwireError("A worker could not start. The log above says why.")

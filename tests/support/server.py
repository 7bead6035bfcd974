"""A server process that a test starts, kills and restarts."""

import contextlib
import itertools
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Self

import httpx
import psutil

from tests.support import preloaded
from tests.support.ports import free_port

PATIENCE_SECONDS = 120

_servers = itertools.count()


def clean_environment(**variables: str) -> dict[str, str]:
    """This process's environment, without the developer's own Gradwire settings."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("GRADWIRE_")}
    return kept | variables


class Server:
    """Runs `command` in a folder of its own. Used in `with`, it leaves nothing behind.

    Subclasses set `command` and `env`, and say through `is_ready` when the server can be used.
    A Python command starts sooner if `preloaded` names the modules that it would import.
    """

    def __init__(self) -> None:
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.command: list[str] = []
        self.env: dict[str, str] = {}
        self.preloaded: tuple[str, ...] = ()
        # Replicas and restarts alternate, so that a replay that depends on a set's order shows.
        self._families = (number % 2 for number in itertools.count(next(_servers)))
        self._temporary = tempfile.TemporaryDirectory(prefix="gradwire-test-")
        self.folder = Path(self._temporary.name)
        self._output = tempfile.TemporaryFile("ab+")  # noqa: SIM115 (outlives the server)
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()
        self._temporary.cleanup()

    def is_ready(self) -> bool:
        raise NotImplementedError

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def log(self) -> str:
        """All that the server has printed, over all its starts."""
        descriptor = self._output.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def start(self, *, wait: bool = True) -> None:
        self._process = preloaded.Popen(
            self.command,
            self.preloaded,
            family=next(self._families),
            cwd=self.folder,
            env=clean_environment(**self.env),
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        if wait:
            self.wait_until_ready()

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        try:
            while not self.is_ready():
                if self._process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{self.command} did not become ready:\n{self.log}")
                time.sleep(0.02)
        except BaseException:
            self.kill()
            raise

    def kill(self) -> None:
        """SIGKILL the server and its children, and wait until they are gone."""
        if self._process is None or self._process.poll() is not None:
            return
        children = psutil.Process(self.pid).children(recursive=True)
        os.killpg(self.pid, signal.SIGKILL)
        self._process.wait()
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                while child.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.005)

    def terminate(self) -> int:
        """SIGTERM the server, wait for it to finish, and return its exit status."""
        self._process.terminate()
        return self._process.wait(PATIENCE_SECONDS)

    def restart(self) -> None:
        """Kill the server if it is running, then start it on the same port."""
        self.kill()
        self.start()

    def status_of(self, path: str) -> int | None:
        """The HTTP status of a GET, or None if nothing answers."""
        try:
            # Plain HTTP, so skip loading certificates, which costs more than the request.
            return httpx.get(self.url + path, trust_env=False, verify=False).status_code
        except httpx.TransportError:
            return None

"""A service for one command's own use, which leaves no process or file behind."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from gradwire import Unavailable

_HOST = "127.0.0.1"
_START_SECONDS = 120
_STOP_SECONDS = 10

Running = tuple[str, "subprocess.Popen[bytes]"]
"""A service's URL and process."""


@contextmanager
def temporary_service() -> Iterator[Running]:
    with (
        tempfile.TemporaryDirectory(prefix="gradwire-demo-") as folder,
        service_in(Path(folder)) as running,
    ):
        yield running


@contextmanager
def service_in(folder: Path, *flags: str) -> Iterator[Running]:
    """Run `gradwire serve` on a free port, with its data and its log in this folder."""
    port, log = _free_port(), folder / "log"
    url = f"http://{_HOST}:{port}"
    # Drop the user's variables, which name their real service's Redis, tokens and address.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("GRADWIRE_")}
    environment |= {k: v for k, v in os.environ.items() if k == "GRADWIRE_KERNEL_CACHE"}
    command = [sys.executable, "-P", "-m", "gradwire_service", "serve", *flags]
    command += ["--host", _HOST, "--port", str(port), "--data", str(folder / "data")]
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
    try:
        _await_ready(url, process, log)
        yield url, process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
            process.wait(_STOP_SECONDS)
        process.kill()
        process.wait()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_HOST, 0))
        return int(probe.getsockname()[1])


def _await_ready(url: str, process: "subprocess.Popen[bytes]", log: Path) -> None:
    deadline = time.monotonic() + _START_SECONDS
    with httpx.Client(trust_env=False) as http:
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if http.get(f"{url}/readyz").is_success:
                    return
            time.sleep(0.05)
    last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
    raise Unavailable(f"The temporary service did not start. {last_line}".strip())

"""A temporary service for the demo, which leaves no process or file behind."""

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


@contextmanager
def temporary_service() -> Iterator[tuple[str, "subprocess.Popen[bytes]"]]:
    """Run `gradwire serve` on a free port and a temporary folder. Gives its URL and process."""
    port = _free_port()
    url = f"http://{_HOST}:{port}"
    # Drop the user's variables, which name their real service's Redis, tokens and address.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("GRADWIRE_")}
    with tempfile.TemporaryDirectory(prefix="gradwire-demo-") as folder:
        log = Path(folder, "log")
        command = [sys.executable, "-P", "-m", "gradwire_service", "serve"]
        command += ["--host", _HOST, "--port", str(port), "--data", str(Path(folder, "data"))]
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
    raise Unavailable(f"The demo's service did not start. {last_line}".strip())

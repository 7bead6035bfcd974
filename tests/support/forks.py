"""Processes that start in a moment, as forks of one that has imported their modules already."""

import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from tests.support.ports import free_port
from tests.support.programs import ROOT
from tests.support.redis_servers import wait_until
from tests.support.server import PATIENCE_SECONDS, clean_environment

SERVICE_MODULES = "gradwire_service.cli", "gradwire_service.server.server"


class Forker:
    """Used in `with`, it leaves none of its forks behind."""

    def __init__(self, *modules):
        self._modules, self._forks = modules, []

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory(prefix="gradwire-test-")
        path = os.pathsep.join([str(ROOT), *sys.path])
        self._parent = subprocess.Popen(
            [sys.executable, "-u", "-m", __name__, *self._modules],
            env=clean_environment(PYTHONPATH=path, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1"),
            cwd=self._folder.name,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        return self

    def __exit__(self, *_):
        for fork in self._forks:
            fork.kill()
        self._parent.communicate()
        self._folder.cleanup()

    def add(self, fork):
        self._forks.append(fork)
        return Path(self._folder.name, f"{len(self._forks)}.log")

    def start(self, log, function, arguments):
        call = [str(log), function.__module__, function.__name__, arguments]
        print(json.dumps(call), file=self._parent.stdin, flush=True)
        pid = int(self._parent.stdout.readline())
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(pid)
        return None


class Fork:
    """A process that calls `function`, whose arguments are JSON."""

    def __init__(self, forker, function, *arguments):
        self._forker, self._call = forker, (function, arguments)
        self._log, self._process = forker.add(self), None

    @property
    def log(self):
        """All that it has printed, over all its starts."""
        return self._log.read_text(errors="replace") if self._log.exists() else ""

    @property
    def is_running(self):
        return bool(self._process and self._process.is_running())

    def start(self):
        self._process = self._forker.start(self._log, *self._call)
        return self

    def signal(self, number):
        with suppress(psutil.NoSuchProcess):
            if self._process:
                self._process.send_signal(number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.wait()

    def wait(self):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self.is_running:
            assert time.monotonic() < deadline, f"It did not end:\n{self.log[-2000:]}"
            time.sleep(0.002)


class ForkedService(Fork):
    """`gradwire serve` on a private port. `function` may change a constant, then call `serve`."""

    def __init__(self, forker, redis, *flags, function=None):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        flags = "--port", str(self.port), "--redis", redis, *flags
        super().__init__(forker, function or serve, *flags)

    def start(self):
        super().start()
        with httpx.Client(trust_env=False, verify=False) as http:
            wait_until(lambda: self._is_ready(http), "the service is ready", PATIENCE_SECONDS)
        return self

    def _is_ready(self, http):
        assert self.is_running, self.log[-2000:]
        with suppress(httpx.TransportError):
            return http.get(f"{self.url}/readyz").status_code == 200
        return False


def serve(*flags):
    sys.argv = ["gradwire", "serve", *flags]
    importlib.import_module("gradwire_service.cli").main()


def _main(modules):
    for module in modules:
        importlib.import_module(module)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # So that ended forks are reaped.
    for line in sys.stdin:
        if pid := os.fork():
            print(pid, flush=True)
            continue
        log, module, name, arguments = json.loads(line)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (output, 1), (output, 2)):
            os.dup2(source, target)
        getattr(importlib.import_module(module), name)(*arguments)
        os._exit(0)


if __name__ == "__main__":
    _main(sys.argv[1:])

"""Python commands that start in a moment, as forks of a process that has done their imports.

Importing is most of what it costs to start the service or a torch script. A fork is a real child
with its own arguments, folder, variables and output, so it is killed and waited for like any other.
"""

import atexit
import ctypes
import inspect
import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

SERVICE = "gradwire_service.cli", "gradwire_service.server.server"
TORCH = "gradwire.torch", "torch._dynamo"  # The first optimizer imports the second.

_READ_AT_START = "PYTHON", "OMP_", "OPENBLAS_"
_PR_SET_CHILD_SUBREAPER = 36
_parents = {}
_starting = threading.Lock()


class Popen(subprocess.Popen):
    """Runs `python SCRIPT`, `python -m` or `python -c` with `modules` imported already.

    A variable that a library reads on import may come too late, unless `_READ_AT_START` has it.
    Forks of one `family` share a seed for the hashes of strings, and so the order of their sets.
    With no modules, or on a system other than Linux, it starts the command as usual.
    """

    def __init__(self, command, modules, *, family=0, **options):
        self._modules, self._family = tuple(modules), family
        super().__init__(command, **options)

    def _execute_child(self, *arguments):
        if not self._modules or sys.platform != "linux":
            return super()._execute_child(*arguments)
        given = inspect.signature(super()._execute_child).bind(*arguments).arguments
        python, *command = map(str, given["args"])
        assert python == sys.executable
        call = {
            "command": command,
            "cwd": str(Path(given["cwd"] or ".").absolute()),
            "env": {k: str(v) for k, v in (given["env"] or os.environ).items()},
            "start_new_session": given["start_new_session"],
        }
        ends = "p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite"
        streams = given["p2cread"], given["c2pwrite"], given["errwrite"]
        streams = [number if stream == -1 else stream for number, stream in enumerate(streams)]
        with _starting:
            self.pid = _parent_for(self._modules, self._family, call["env"]).fork(call, streams)
        self._child_created = True
        return self._close_pipe_fds(*(given[end] for end in ends))


def run(command, modules, *, timeout=None, **options):
    """Like `subprocess.run` with `capture_output` and `text`."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with Popen(command, modules, text=True, **pipes, **options) as process:
        try:
            output = process.communicate(timeout=timeout)
        finally:
            process.kill()
    return subprocess.CompletedProcess(command, process.returncode, *output)


def output_of(command, modules, **options):
    """What a command prints. It must succeed."""
    ran = run(command, modules, **options)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


def _parent_for(modules, family, env):
    early = frozenset(item for item in env.items() if item[0].startswith(_READ_AT_START))
    key = os.getpid(), modules, family, early
    if key not in _parents:
        _parents[key] = _Parent(modules, {k: v for k, v in env.items() if "GRADWIRE" not in k})
    return _parents[key]


class _Parent:
    def __init__(self, modules, env):
        self._line, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
        script = Path(__file__).with_name("preloading.py")
        with far:
            self._process = subprocess.Popen(
                [sys.executable, "-P", script, str(far.fileno()), *modules],
                env=env,
                pass_fds=[far.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        atexit.register(self.close)

    def fork(self, call, streams):
        with _adopting_orphans():
            socket.send_fds(self._line, [json.dumps(call).encode()], streams)
            if not (pid := self._line.recv(32)):
                raise RuntimeError(f"Preloading failed:\n{self._process.stdout.read().decode()}")
        return int(pid)

    def close(self):
        self._line.close()
        self._process.kill()
        self._process.wait()
        self._process.stdout.close()


@contextmanager
def _adopting_orphans():
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0))

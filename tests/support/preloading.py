"""The parent of `preloaded.Popen`: it imports modules, then forks for each call on a socket."""

import gc
import importlib
import json
import os
import runpy
import socket
import sys
import time
import types
from contextlib import suppress
from pathlib import Path


def preload(modules):
    gc.disable()
    with suppress(Exception):  # The fork meets the same error, and shows it in its own output.
        for module in modules:
            importlib.import_module(module)
    gc.freeze()  # Or each fork's first collection would copy every page.
    gc.enable()


def wait_for_calls(line):
    """Returns only in a fork, once the caller has adopted it."""
    while True:
        message, streams, *_ = socket.recv_fds(line, 1 << 20, 3)
        if not message:
            os._exit(0)
        if not (middle := os.fork()):
            leave_parent()
            return json.loads(message), streams
        os.waitpid(middle, 0)
        for stream in streams:
            os.close(stream)


def leave_parent():
    middle = os.getpid()
    if os.fork():
        os._exit(0)
    while os.getppid() == middle:
        time.sleep(0.001)


def enter(call, streams):
    if call["start_new_session"]:
        os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(call["cwd"])
    os.environ.clear()
    os.environ.update(call["env"])


def run(first, *rest):
    if first == "-m":
        sys.argv = [first, *rest[1:]]
        sys.path.insert(0, str(Path.cwd()))
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv = [first, *rest[1:]]
        sys.path.insert(0, "")
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        exec(compile(rest[0], "<string>", "exec"), vars(main))
    else:
        sys.argv = [first, *rest]
        sys.path.insert(0, str(Path(first).resolve().parent))
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    with socket.socket(fileno=int(sys.argv[1])) as line:
        preload(sys.argv[2:])
        call, streams = wait_for_calls(line)
        enter(call, streams)
        line.send(str(os.getpid()).encode())
    run(*call["command"])

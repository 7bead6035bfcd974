"""The command in a process of its own, on a pseudo-terminal."""

import os
import pty
import re
import select
import subprocess
import sys
import time

from tests.support.server import PATIENCE_SECONDS, clean_environment

COMMAND = [sys.executable, "-m", "gradwire_service"]
_STYLE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class Terminal:
    def __init__(self, *arguments, **variables):
        self.keyboard, screen = pty.openpty()
        self.raw = b""
        self.process = subprocess.Popen(
            [*COMMAND, *arguments],
            env=clean_environment(TERM="xterm", COLUMNS="100", PYTHONUTF8="1", **variables),
            stdin=screen,
            stdout=screen,
            stderr=screen,
        )
        os.close(screen)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.terminate()
        self.process.wait()
        os.close(self.keyboard)

    @property
    def text(self):
        return _STYLE.sub("", self.raw.decode(errors="replace"))

    def expect(self, pattern):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (match := re.search(pattern, self.text)):
            assert time.monotonic() < deadline and self._read(), f"No {pattern} in {self.text}"
        return match

    def type(self, keys):
        os.write(self.keyboard, keys.encode())

    def exit_code(self):
        while self._read():
            pass
        return self.process.wait()

    def _read(self):
        """False once the command has closed the terminal."""
        if not select.select([self.keyboard], [], [], 1)[0]:
            return True
        try:
            chunk = os.read(self.keyboard, 65536)
        except OSError:
            return False
        self.raw += chunk
        return bool(chunk)

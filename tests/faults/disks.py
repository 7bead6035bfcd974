"""A real small filesystem, mounted in a user namespace so that it needs no privilege."""

import errno
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.service import Service


class SmallDisk:
    """Programs started with `inside` see it at `mount`, and this process sees it at `folder`."""

    def __init__(self, nbytes):
        self._nbytes = nbytes

    def __enter__(self):
        self.mount = Path(tempfile.mkdtemp(prefix="disk-"))
        script = f"mount -t tmpfs -o size={self._nbytes} small {self.mount} && echo && cat"
        self._holder = subprocess.Popen(
            ["unshare", "--map-root-user", "--mount", "sh", "-c", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline(), "this test needs unprivileged user namespaces"
        pid = str(self._holder.pid)
        self.folder = Path(f"/proc/{pid}/root{self.mount}")
        self.inside = ["nsenter", "--target", pid, "--user", "--mount", "--preserve-credentials"]
        return self

    def __exit__(self, *_):
        self._holder.communicate()
        self.mount.rmdir()

    @property
    def free(self):
        return shutil.disk_usage(self.folder).free

    def service(self, *flags):
        launcher = [*self.inside, sys.executable, "-m", "gradwire_service"]
        return Service(*flags, data=self.mount / "data", launcher=launcher)

    def fill(self):
        """As another program would, to the last byte."""
        with (self.folder / "filler").open("ab", buffering=0) as file:
            try:
                while True:
                    file.write(bytes(1 << 20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
        assert self.free == 0

"""nginx, running the configuration that we ship."""

import re
from collections.abc import Iterable

from tests.support.programs import ROOT, program
from tests.support.server import Server


class Nginx(Server):
    """deploy/nginx.conf in front of replicas on loopback. Only addresses and paths differ.

    With `prefix`, it serves them under that path.
    """

    def __init__(self, upstream_ports: Iterable[int], prefix: str = "") -> None:
        super().__init__()
        addresses = [f"127.0.0.1:{port}" for port in upstream_ports]
        text = (ROOT / "deploy" / "nginx.conf").read_text()
        text = text.replace("/tmp/", f"{self.folder}/")
        text = _replace(text, r"listen 8000;", f"listen 127.0.0.1:{self.port};")
        text = _replace(
            text,
            r"(?: *server replica-\d+:8000(.*;)\n)+",
            "".join(rf"server {address}\1\n" for address in addresses),
        )
        if prefix:
            text = _replace(text, r"location / \{", f"location {prefix}/ {{")
            text = _replace(text, "http://gradwire;", "http://gradwire/;")
        path = self.folder / "nginx.conf"
        path.write_text(text)
        self.command = [program("nginx"), "-e", "stderr", "-c", str(path), "-g", "daemon off;"]

    def is_ready(self) -> bool:
        # nginx writes this file once it listens. Asking it instead would reach a replica.
        pid_file = self.folder / "nginx.pid"
        return pid_file.exists() and pid_file.read_text().strip() == str(self.pid)


def _replace(text: str, pattern: str, replacement: str) -> str:
    text, count = re.subn(pattern, replacement, text)
    assert count == 1, f"deploy/nginx.conf should match {pattern!r} once"
    return text

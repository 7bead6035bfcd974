"""Runs an example against a proxy."""

import json
import subprocess

from tests.support import proxy as faults
from tests.support.programs import ROOT, search_path
from tests.support.server import clean_environment

EXAMPLES = ROOT / "examples" / "languages"


def run(command, proxy, **variables):
    environment = clean_environment(GRADWIRE_URL=proxy.url, no_proxy="127.0.0.1", **variables)
    environment["PATH"] = search_path()
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def train(command, proxy, http, last_fault=faults.relay):
    """What the example prints, having checked it against the service's last parameters."""
    final = {}

    def read_before_deleting(exchange):
        final.update(http.get(f"{exchange.path}/params").json())
        last_fault(exchange)

    proxy.once(read_before_deleting, "DELETE")
    done = run(command, proxy)
    assert done.returncode == 0, done.stderr
    printed = json.loads(done.stdout)
    assert printed == final["params"] | {"step": final["step"]}
    assert http.get(proxy.requests[-1].removeprefix("DELETE ")).status_code == 404
    return printed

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


def train_through_faults(command, proxy, http):
    """Six requests fail, each of which the example must send again."""
    proxy.once(faults.drop_reply, "POST /v1/sessions")
    busy = faults.answer(503, headers={"Retry-After": "0"})
    for fault in faults.drop_reply, faults.cut_reply, faults.drop_request, busy:
        proxy.once(fault, "/step")
        proxy.once(faults.duplicate, "/step")
    return train(command, proxy, http, faults.drop_reply)

"""Trains a session in each worker mode, with release 0.1.0's client: python old_clients.py URL NAME

Each line of input is a number of steps. The reply is a line with a hash of each caller's weights.
The callers live on between the lines, so they hold stamps that an earlier replica gave them.
"""

import hashlib
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import gradwire

# The larger ones pass 16 MiB of gradients, so that each release takes snapshots.
RUNS = {
    "solo": (200_000, {"ema": 0.5}),
    "lossy": (300, {"wire": "int8", "accumulate": 2}),
    "sync": (100_000, {"workers": {"mode": "sync", "count": 2}}),
    "async": (300, {"workers": {"mode": "async", "staleness_scaling": "inverse"}}),
    "ssp": (300, {"workers": {"mode": "ssp", "count": 2, "max_lead": 1}}),
}


class Caller:
    def __init__(self, url, name, run, worker):
        size, settings = RUNS[run]
        self.params, self.steps = np.linspace(-1, 1, size), 0
        self.target = np.arange(size) % (5 if worker == "b" else 7) / 8
        client = gradwire.Client(url)
        self.session = client.create(self.params, id=f"{name}-{run}", worker=worker, **settings)

    def step(self):
        self.steps += 1
        reply = self.session.update(self.params, self.params - self.target, loss=1 / self.steps)
        assert reply.applied, reply.reason


def main(url, name):
    assert gradwire.version.__version__ == "0.1.0" and not hasattr(gradwire.Session, "send")
    teams = {
        run: [Caller(url, name, run, each) for each in ("ab" if "workers" in settings else [None])]
        for run, (_, settings) in RUNS.items()
    }
    with ThreadPoolExecutor(2) as threads:
        for line in sys.stdin:
            for _ in range(int(line)):
                for run, team in teams.items():  # Taking turns makes the other modes repeatable.
                    list((threads.map if run == "sync" else map)(Caller.step, team))
                teams["solo"][0].session.metric(0.5)
            hashes = {
                run: [hashlib.sha256(each.params).hexdigest() for each in team]
                for run, team in teams.items()
            }
            print(json.dumps(hashes), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

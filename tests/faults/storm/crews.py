"""A process that has one caller of each scenario, each on a thread."""

import itertools
import json
import logging
import os
import random
import sys
import threading
import time
import traceback
from contextlib import closing
from pathlib import Path

from gradwire import Client
from gradwire.transport import resending
from tests.faults.storm import teams
from tests.faults.storm.logbook import Logbook
from tests.faults.storm.names import TOKEN
from tests.faults.storm.scenarios import SCENARIOS, Script
from tests.support.programs import ROOT
from tests.support.server import Server

TIMEOUT_SECONDS = 1
"""After this much silence a caller resends, or checks on its replica."""
ENV = {
    "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]),
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


class Crew(Server):
    """`orders` are the arguments of `_Callers`."""

    def __init__(self, rank, **orders):
        super().__init__()
        self.env, self.preloaded = ENV, ("tests.faults.storm.teams", "tests.support.server")
        self.command = [sys.executable, "-m", __name__, json.dumps({"rank": rank, **orders})]

    def is_ready(self):
        return True


class _Client(Client):
    def __init__(self, urls, token, **options):
        super().__init__(urls, token, patience=600, first_patience=600, **options)
        self._options = options

    def under(self, token):
        """The same way to the service, with another token."""
        return _Client(self.url, token, **self._options)


class _Callers:
    def __init__(self, rank, folder, names, urls, think_seconds):
        self._rank, self._folder, self._urls = rank, Path(folder), urls
        self._think_seconds = think_seconds
        for scenario in map(SCENARIOS.get, names):
            if rank in scenario.ranks:
                threading.Thread(target=self._call, args=(scenario,)).start()

    def _call(self, scenario):
        logbook = Logbook(self._folder, scenario.name, self._rank)
        urls = self._urls["nginx" if scenario.has_one_url else "replicas"]
        # A worker of each team sends whole steps, whatever the others do.
        parts = False if self._rank == 2 else scenario.parts
        client = _Client(urls, TOKEN, timeout=TIMEOUT_SECONDS, parts=parts)
        try:
            if isinstance(scenario, Script):
                self._play(client, scenario, logbook)
            else:
                teams.work(client, scenario, self._rank, logbook, self._think)
        except Exception:
            logbook.write("failed", why=traceback.format_exc(limit=-8))

    def _play(self, client, script, logbook):
        name, settings = script.name, script.settings
        with _Client(self._urls["calm"], TOKEN) as calm_client:
            calm = list(script.calls(calm_client, name, f"{name}.calm", settings))
        for number in itertools.count():
            with closing(script.calls(client, name, f"{name}.{number}", settings)) as calls:
                for place, (told, expected) in enumerate(zip(calls, calm, strict=True)):
                    assert told == expected, f"Play {number}, call {place}: {told}, not {expected}"
                    logbook.write("answered")
                    self._think(0.5)
            logbook.write("played")
            if self._is_over():
                break
        logbook.write("finished")

    def _think(self, scale=1):
        if not self._is_over():
            time.sleep(scale * self._think_seconds * random.uniform(0.5, 1.5))

    def _is_over(self):
        return (self._folder / "over").exists()


if __name__ == "__main__":
    logging.getLogger("gradwire").setLevel(logging.ERROR)
    resending._LONGEST_PAUSE = 0.4
    _Callers(**json.loads(sys.argv[1]))
    threading.Event().wait()  # Once the main thread ends, Python starts no thread pools.

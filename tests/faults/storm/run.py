"""One site's fault run: start it, strike it, let it calm down, and see what is left."""

import itertools
import random
import re
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from gradwire import Client, GradwireError
from tests.faults.storm import doors
from tests.faults.storm.audit import audit
from tests.faults.storm.calls import CALLS
from tests.faults.storm.crews import Crew
from tests.faults.storm.logbook import Logbook
from tests.faults.storm.model import RANKS
from tests.faults.storm.names import TOKEN
from tests.faults.storm.outages import Outages
from tests.faults.storm.scenarios import SCENARIOS, Team
from tests.faults.storm.sites import SITES
from tests.support.server import PATIENCE_SECONDS

_GAVE_UP_STARTING = re.compile(r"in lifespan.*errors\.Unavailable")
"""A replica does so if its store is down."""
_BURSTS_BETWEEN_CHECKS = 3
_FOR_EACH_OUTAGE = 19
"""So many faults strike requests and replies."""


@dataclass
class Report:
    faults: Counter
    by_call: Counter
    """The faults in requests and replies again, by the kind of call and the kind of fault."""
    figures: dict
    findings: list
    """All that went wrong."""


def run(site, faults, seed, names=tuple(SCENARIOS), think_seconds=0.7, outages=""):
    """At least this many faults.

    Each kind of outage that matches `outages` strikes. With all scenarios, each call is struck.
    """
    with ExitStack() as stack:
        storm = _Storm(stack, site, seed, names, think_seconds, outages)
        storm.rage(faults)
        storm.calm_down()
        return storm.report()


class _Storm:
    def __init__(self, stack, site, seed, names, think_seconds, outages):
        self._rng, self._findings = random.Random(seed), {}
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="storm-")))
        self._logbooks = {
            name: [Logbook(self._folder, name, rank) for rank in SCENARIOS[name].ranks]
            for name in names
        }
        self._site = site = SITES[site](stack)
        self._doors = doors.Doors(stack, site, self._rng)
        urls = {
            "replicas": [self._doors.urls[replica] for replica in site.replicas],
            "nginx": self._doors.urls[site.nginx],
            "calm": site.replicas[0].url,
        }
        orders = {"folder": str(self._folder), "names": list(names), "urls": urls}
        self._crews = [
            stack.enter_context(Crew(rank, think_seconds=think_seconds, **orders))
            for rank in range(RANKS + 1)
        ]
        self._outages = Outages(site, self._crews, self._doors, self._rng, outages)

    def rage(self, faults):
        """Outages come a few at a time. Now and then, each caller must get an answer again."""
        struck, allowed = self._outages.struck, 0
        for burst in itertools.count():
            if not burst % _BURSTS_BETWEEN_CHECKS:
                self._await("answered")
            has_all = len(struck) == len(self._outages.names)
            if not self._logbooks or (has_all and allowed + struck.total() >= faults):
                break
            count = self._rng.randint(2, 4)
            due = min(_FOR_EACH_OUTAGE * (struck.total() + count), faults - struck.total())
            self._doors.allow(max(due - allowed, 0))
            allowed = max(due, allowed)
            self._outages.strike(count)
        self._await("answered")
        while self._logbooks and not self._doors.has_struck_enough(
            CALLS if self._logbooks.keys() == SCENARIOS.keys() else ()
        ):
            self._await("answered")

    def calm_down(self):
        """Let the scripts end. Then kill all, so that what is audited comes from the store."""
        for crew in self._crews[:-1]:
            crew.kill()
        (self._folder / "over").touch()
        self._await("finished", scripts_only=True)
        for process in (self._crews[-1], *self._site.replicas):
            process.kill()
        self._site.replicas[0].start()

    def report(self):
        url, gradients, plays = self._site.replicas[0].url, 0, 0
        for name, logbooks in self._logbooks.items():
            plays += len(logbooks[0].read("played"))
            if isinstance(team := SCENARIOS[name], Team):
                try:
                    gradients += audit(url, TOKEN, team, logbooks)
                except (AssertionError, GradwireError) as error:
                    self._findings[name] = repr(error)
        with Client(url, TOKEN) as client:
            ids = [session["id"] for session in client.sessions()]
        logs = [replica.log for replica in self._site.replicas]
        findings = [f"{name}: {why}" for name, why in self._findings.items()] + self._doors.errors
        findings += [
            line[-1500:]
            for line in "".join(logs).splitlines()
            if "Traceback" in line and not _GAVE_UP_STARTING.search(line)
        ]
        faults = self._outages.struck.copy()
        for (_, name), count in self._doors.struck.items():
            faults[name] += count
        figures = {
            "Requests": self._doors.statuses.total(),
            "Abandoned requests that a woken replica served": self._doors.served_late,
            "Snapshots": sum(log.count("Took a snapshot.") for log in logs),
            "Scripts played and compared": plays,
            "Gradients of teams counted": gradients,
            "Deleted sessions that a late fork or import made again": sum(
                id.endswith(("-fork", "-import")) for id in ids
            ),
        }
        return Report(faults, +self._doors.struck, figures, findings)

    def _await(self, kind, scripts_only=False):
        """Wait for one more such line from each caller. A scenario that fails is out of the run."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        waiting = {
            (name, logbook): 0 if scripts_only else len(logbook.read(kind))
            for name, logbooks in self._logbooks.items()
            for logbook in logbooks
            if not (scripts_only and isinstance(SCENARIOS[name], Team))
        }
        while waiting := {
            (name, logbook): count
            for (name, logbook), count in waiting.items()
            if name in self._logbooks and len(logbook.read(kind)) <= count
        }:
            time.sleep(0.05)
            self._drop_failed({name for name, _ in waiting if time.monotonic() > deadline})
        self._drop_failed(())

    def _drop_failed(self, stalled):
        for name, logbooks in list(self._logbooks.items()):
            whys = [line["why"] for logbook in logbooks for line in logbook.read("failed")]
            if whys or name in stalled:
                self._findings[name] = whys[0] if whys else "A caller got no more answers."
                del self._logbooks[name]

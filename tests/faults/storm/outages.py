"""Kills, pauses and full stores. Each begins as a request sets off, and says whether it struck."""

import os
import re
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from tests.faults.storm.crews import TIMEOUT_SECONDS

_WAIT_SECONDS, _STARTS = 5, 20
# A caller checks on a replica after a second, and gives the check as long as its timeout.
_PAST_FAILOVER_SECONDS = 2 + TIMEOUT_SECONDS


class Outages:
    def __init__(self, site, crews, doors, rng, only):
        """`crews` ends with the one that must not be killed. `only` is a pattern for the kinds."""
        self._site, self._doors, self._rng = site, doors, rng
        self.struck = Counter()
        briefly, for_long = partial(self._pause, 0), partial(self._pause, _PAST_FAILOVER_SECONDS)
        kinds = {
            "Replicas killed": (self._kill, site.replicas),
            "Workers' processes killed": (self._kill, crews[:-1]),
            "Redis nodes killed": (self._kill, site.nodes),
            "Replicas paused briefly": (briefly, site.replicas),
            "Replicas paused until callers fail over": (for_long, site.replicas),
            "Workers' processes paused": (self._pause_any_time, crews),
            "Redis nodes paused": (self._pause_any_time, site.nodes),
            "Stores filled, and freed": (self._fill, site.containers),
        }
        self._kinds = {
            name: kind for name, kind in kinds.items() if kind[1] and re.search(only, name)
        }

    @property
    def names(self):
        return list(self._kinds)

    def strike(self, most):
        """Up to this many at once, of the kinds that have struck least. No two share a victim."""
        names = sorted(self._kinds, key=lambda name: self.struck[name] + 2 * self._rng.random())
        chosen = {}
        for name in names[:most]:
            chosen.setdefault(self._rng.choice(self._kinds[name][1]), name)
        with ThreadPoolExecutor(most) as pool:
            outcomes = pool.map(self._strike_one, chosen.values(), chosen)
            self.struck.update(name for name in outcomes if name)

    def _strike_one(self, name, victim):
        time.sleep(self._rng.uniform(0, 0.2))
        self._doors.await_request(self._servers_of(victim), _WAIT_SECONDS)
        time.sleep(self._rng.uniform(0, 0.004))
        return name if self._kinds[name][0](victim) else None

    def _servers_of(self, victim):
        return [victim] if victim in self._site.replicas else self._site.replicas

    def _kill(self, victim):
        os.kill(victim.pid, signal.SIGKILL)  # At once. `kill` first looks for its children.
        victim.kill()
        for _ in range(_STARTS - 1):
            with suppress(RuntimeError):  # A replica gives up if its store is down.
                victim.start()
                return True
            time.sleep(0.3)
        victim.start()
        return True

    def _pause(self, least_seconds, victim):
        """A server's pause has struck only if a request was waiting for it at the end."""
        os.kill(victim.pid, signal.SIGSTOP)
        try:
            time.sleep(least_seconds + self._rng.uniform(0.05, 0.5))
            is_server = victim in (*self._site.replicas, *self._site.nodes)
            return not is_server or self._doors.is_awaiting(self._servers_of(victim))
        finally:
            self._doors.wakings[victim] += 1
            os.kill(victim.pid, signal.SIGCONT)

    def _pause_any_time(self, victim):
        """Half of these outlast the timeouts of those who wait for it."""
        return self._pause(self._rng.choice([0, 1.5 * TIMEOUT_SECONDS]), victim)

    def _fill(self, container):
        """It has struck only if a caller got 507."""
        statuses, deadline = self._doors.statuses, time.monotonic() + _WAIT_SECONDS
        refusals = statuses[507]
        while statuses[507] == refusals and time.monotonic() < deadline:
            self._site.fill(container)
            time.sleep(0.1)
        time.sleep(self._rng.uniform(0, 0.5))
        self._site.free(container)
        return statuses[507] > refusals

"""Faults just before and just after each store command of a sharded session's commit.

python -m tests.faults.phases

Two replicas reach one durable Redis through taps. The first coordinates, and keeps one slice. The
second keeps the other. A third, which no session has met before its end, reads the result.
"""

import argparse
import itertools
import signal
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from gradwire.transport.placement import stable_hash
from gradwire_service.sessions.replica import hot_copy
from gradwire_service.sessions.replica.shards import exchange
from gradwire_service.store.redis import scripts
from tests.faults import phase_worker
from tests.faults.phase_worker import SETTINGS, START, connect, step_to
from tests.faults.sharded import journals, listeners, records
from tests.support import forks
from tests.support.forks import Fork, ForkedService, Forker
from tests.support.redis_servers import DURABLE, RedisServer, wait_until
from tests.support.redis_tap import Tap
from tests.support.server import PATIENCE_SECONDS

ACTIONS = "lone", "round", "params", "restore"
KILLED = "coordinator", "keeper", "worker", "redis"
PAUSED = "paused coordinator", "paused keeper"
PHASES = "stage", "mail", "propose", "commit", "snapshot", "read"
_SCRIPTS = {"snapshot": [scripts.COMPACT], "read": [scripts.READ, scripts.HEAD]}


class Fault(NamedTuple):
    action: str
    victim: str | None = None
    when: str = "before"
    phase: str = "stage"
    number: int = 1
    """Which of the commands of that phase, from 1."""


def phase_of(command):
    name, *arguments = (each[:200].decode("latin-1") for each in command[:4])
    if name == "PUBLISH":
        return "mail"
    if name in ("SET", "GET") and ":chunk:" in arguments[0] and ":anchor-" not in arguments[0]:
        return "stage" if name == "SET" else "read"
    if name != "EVALSHA":
        return None
    if (script := (name, arguments[0])) == scripts.APPEND:
        return "propose" if arguments[2].startswith("gradwire:{~") else "commit"
    return next((phase for phase, own in _SCRIPTS.items() if script in own), None)


def serve_with_early_snapshots(*flags):
    """A snapshot is then due after every second event, and so after each action's."""
    hot_copy._FEWEST_EVENTS = 2
    forks.serve(*flags)


class Rig:
    def __init__(self, stack):
        modules = *forks.SERVICE_MODULES, "tests.faults.phases"
        self.forker = stack.enter_context(Forker(*modules))
        self.redis = stack.enter_context(
            RedisServer(*DURABLE, "--auto-aof-rewrite-min-size", "4mb")
        )
        self.taps = taps = [stack.enter_context(Tap(self.redis)) for _ in range(2)]
        self.replicas = [
            ForkedService(self.forker, tap.url, function=serve_with_early_snapshots) for tap in taps
        ]
        for tap, replica in zip(taps, self.replicas, strict=True):
            tap.around = partial(self._around, replica)
        self.urls = [replica.url for replica in self.replicas]
        self._fault, self._counts, self._lock = None, Counter(), threading.Lock()
        self._struck = threading.Event()
        self._ids = (id for n in itertools.count() if stable_hash(id := f"s{n}") % 2 == 0)
        self.third = ForkedService(self.forker, self.redis.url).start()
        self.reader = stack.enter_context(connect(self.third.url))
        self._checkpoint = Path(stack.enter_context(tempfile.TemporaryDirectory()), "checkpoint")
        self._calm, self._victim = {}, None

    def new_id(self):
        """That of a session which the first replica coordinates."""
        return next(self._ids)

    def revive(self):
        for replica in self.replicas:
            if not replica.is_running:
                replica.start()
        with self.redis.client() as redis:
            for source in scripts._sources.values():  # Or a command would come twice.
                redis.script_load(source)
            wait_until(lambda: listeners(redis) == 3, "all replicas listen")

    def check(self, fault):
        """Raises unless the run has an unsharded one's bits. False if the command did not come.

        It may come next time: a keeper that has been silent gets no mail for a while.
        """
        if fault.action not in self._calm:
            self._calm[fault.action] = self._run(Fault(fault.action), shards=1)
        assert self._run(fault, shards=2) == self._calm[fault.action], fault
        for replica in [*self.replicas, self.third]:
            assert not replica.log.partition("Traceback")[2][:3000], fault
        return self._struck.is_set()

    def _run(self, fault, shards):
        self.revive()
        id, is_team = self.new_id(), fault.action == "round"
        ranks, step = ([0, 1], 1) if is_team else ([None], 2)
        team = {"workers": {"mode": "sync", "count": 2}, "worker": 0} if is_team else {}

        def all_step_to(client, step):
            with ThreadPoolExecutor() as pool:
                return list(pool.map(lambda rank: step_to(client, id, rank, step), ranks))

        with connect(self.urls) as client:
            session = client.create(START.copy(), id=id, shards=shards, **SETTINGS, **team)
            if fault.action == "restore" and shards == 1:
                all_step_to(client, 1)
                self._checkpoint.write_bytes(session.checkpoint())
            seen = all_step_to(client, step)
            if shards > 1:
                self._await_snapshots(id)
            seen += self._act(fault, id, ranks, step)
            seen += all_step_to(client, step + 2)
        seen += all_step_to(self.reader, step + 3)
        info = (session := self.reader.session(id)).info()
        session.delete()
        # A caller that dies and starts again has no way to name the request that it had sent.
        may_repeat = fault.action in ("params", "restore")
        return seen, may_repeat or (info["step"], info["updates"])

    def _await_snapshots(self, id):
        """Or their commands would be counted with the action's."""
        with self.redis.client() as redis:
            own = journals(redis, id)
            wait_until(lambda: all(records(redis, each) < 2 for each in own), "they are taken")

    def _act(self, fault, id, ranks, step):
        options = {"timeout": 0.5} if fault.victim in PAUSED else {}  # To give up on it sooner.
        arguments = fault.action, step, str(self._checkpoint), options
        workers = [
            Fork(self.forker, phase_worker.main, self.urls, id, rank, *arguments) for rank in ranks
        ]
        victims = dict(zip(KILLED, [*self.replicas, workers[0], self.redis], strict=True))
        self._victim = victim = victims.get((fault.victim or "").removeprefix("paused "))
        self._counts, self._struck = Counter(), threading.Event()
        with self._lock:  # The first command waits until there is a worker to kill.
            self._fault = fault if victim else None
            for worker in workers:
                worker.start()

        def have_ended():
            return not any(worker.is_running for worker in workers)

        wait_until(lambda: self._struck.is_set() or have_ended(), "it strikes", PATIENCE_SECONDS)
        self._struck.wait(0.2 if victim else 0)  # A snapshot may follow the last reply.
        with self._lock:
            self._fault = None
        if self._struck.is_set() and fault.victim in ("worker", "redis"):
            victim.start()
        for worker in workers:
            worker.wait()
        if fault.victim in PAUSED:  # It wakes up to a session that has moved on.
            victim.signal(signal.SIGCONT)
        assert all("holds" in w.log and "Traceback" not in w.log for w in workers), (
            fault,
            [worker.log[-1500:] for worker in workers],
        )
        return [worker.log.rpartition("holds")[2].split()[0] for worker in workers]

    @contextmanager
    def _around(self, sender, command):
        with self._lock:
            fault, phase = self._fault, phase_of(command)
            self._counts[phase] += 1
            if fault and (phase, self._counts[phase]) == (fault.phase, fault.number):
                if fault.when == "before":
                    self._strike(fault, sender)
                else:
                    yield
                    self._strike(fault, sender)
                    return
        yield

    def _strike(self, fault, sender):
        if fault.victim in PAUSED:
            self._victim.signal(signal.SIGSTOP)
        else:
            self._victim.kill()
        self._struck.set()
        if fault.victim in KILLED and self._victim in (sender, self.redis):
            raise ConnectionError


def enumerate_faults(actions, victims, phases):
    """Yields each fault that struck. A phase ends with the first number that never comes."""
    with ExitStack() as stack:
        rig = Rig(stack)
        for kind in itertools.product(actions, victims, ["before", "after"], phases):
            for number in itertools.count(1):
                has_struck = rig.check(fault := Fault(*kind, number))
                if not has_struck and fault.phase == "mail":
                    time.sleep(exchange._SHUNNED_SECONDS)
                    has_struck = rig.check(fault)
                if not has_struck:
                    break
                yield fault


if __name__ == "__main__":
    from tests.faults import phases  # Forks cannot import a function from `__main__`.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--actions", nargs="+", choices=ACTIONS, default=ACTIONS)
    parser.add_argument("--victims", nargs="+", choices=KILLED + PAUSED, default=KILLED)
    parser.add_argument("--phases", nargs="+", choices=PHASES, default=PHASES)
    began, total = time.monotonic(), 0
    faults = phases.enumerate_faults(**vars(parser.parse_args()))
    for (action, victim), group in itertools.groupby(faults, lambda fault: fault[:2]):
        counts = Counter(fault.phase for fault in group)
        total += counts.total()
        print(f"{action:8}{victim:20}", *(f"{n} {p}," for p, n in counts.items()), flush=True)
    print(f"{total} faults in {time.monotonic() - began:.0f} s")

"""A seeded fault run: four worker processes, two replicas, nginx and a durable Redis.

python -m tests.faults.storm sync --faults 500
python -m tests.faults.storm sync --faults 500 --shards 4 --cluster

With shards, three of the workers have the URLs of both replicas. Of a Cluster, single nodes die.
"""

import argparse
import asyncio
import http.client
import json
import os
import random
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress

import numpy as np

from gradwire import AsyncClient, Client
from tests.faults import storm_worker
from tests.faults.storm_worker import CELLS, WORKERS, digest, gradient, join
from tests.support import proxy
from tests.support.nginx import Nginx
from tests.support.programs import ROOT
from tests.support.redis_servers import DURABLE, Cluster, RedisServer, wait_until
from tests.support.server import PATIENCE_SECONDS, Server
from tests.support.service import Service

ID = "storm"
KEY = f"gradwire:{{:{ID}}}"
# The kills are in the order in which their victims can start again.
KILLS = ("Redis killed", "replica killed", "worker killed")
SHARES = {
    **dict.fromkeys(KILLS, 1),
    "reply dropped": 3,
    "reply cut short": 1,
    "request cut short": 1,
    "request duplicated": 2,
    "request duplicated late, to any replica": 2,
}


class Worker(Server):
    def __init__(self, doors, mode, shards, rank):
        super().__init__()
        self.env = {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]), "OMP_NUM_THREADS": "1"}
        self.doors, urls = doors, ",".join(door.url for door in doors)
        self._command = [sys.executable, "-m", storm_worker.__name__, urls, ID, mode]
        self._command += [str(shards), str(rank)]

    def start(self, *, wait=False):
        self.command = [*self._command, str(max(self.sent(), default=-1) + 1)]
        super().start(wait=False)

    def sent(self):
        return [line["sent"] for line in self._lines() if "sent" in line]

    def answers(self):
        return [line for line in self._lines() if "answered" in line]

    def answer_count(self):
        assert self._process.poll() is None, self.log[-2000:]
        return self.log.count('{"answered"')

    def _lines(self):
        return [json.loads(line) for line in self.log.splitlines() if line.startswith("{")]


class Storm:
    def __init__(self, stack, mode, seed, shards, cluster):
        self.mode, self.rng = mode, random.Random(seed)
        self.faults, self.snapshots = Counter(), set()
        self.redis = stack.enter_context((Cluster if cluster else RedisServer)(*DURABLE))
        self.nodes = self.redis.nodes if cluster else [self.redis]
        self.home = self.redis.node_of(KEY) if cluster else self.redis
        self.replicas = [stack.enter_context(Service(redis=self.redis.url)) for _ in range(2)]
        nginx = stack.enter_context(Nginx(replica.port for replica in self.replicas))
        # nginx keeps a session on one replica, so two of the workers go round it.
        ways = [[nginx], [nginx], *([replica] for replica in self.replicas)]
        if shards > 1:  # In both orders, so that each replica coordinates, and keeps each slice.
            ways[1:] = self.replicas, self.replicas, self.replicas[::-1]
        self.workers = []
        for rank, way in enumerate(ways):
            doors = [stack.enter_context(proxy.Proxy(server.port)) for server in way]
            self.workers.append(stack.enter_context(Worker(doors, mode, shards, rank)))

    def rage(self, count):
        """Faults come up to three at a time. Then each worker must get an answer again."""
        kinds = list(Counter(SHARES).elements())
        plan = (kinds * count)[:count]
        self.rng.shuffle(plan)
        self._await_progress()
        while plan:
            size = self.rng.randint(1, 3)
            burst, plan = plan[:size], plan[size:]
            for kind in burst:
                if kind not in KILLS:
                    self._disturb(kind)
            self._kill([kind for kind in KILLS for _ in range(burst.count(kind))], plan)
            self._await_progress()

    def calm_down(self):
        """Stop the workers, and with the replicas any request of theirs that is still under way."""
        for process in [*self.workers, *self.replicas]:
            process.kill()
        self.replicas[0].start()
        return self.replicas[0].url

    def _disturb(self, kind):
        fault = {
            "reply dropped": proxy.drop_reply,
            "reply cut short": proxy.cut_reply,
            "request cut short": proxy.drop_request,
            "request duplicated": proxy.duplicate,
        }.get(kind) or echo(self.rng.choice(self.replicas).port, self.rng.uniform(0, 0.3))
        struck = threading.Event()

        def strike(exchange):
            is_first = not struck.is_set()
            struck.set()
            (fault if is_first else proxy.relay)(exchange)

        worker, path = self.rng.choice(self.workers), self.rng.choice(["/step", "/sessions"])
        for door in worker.doors:  # Such requests may all go through one of them.
            door.once(strike, path)
        assert struck.wait(PATIENCE_SECONDS), f"No request came for: {kind}"
        self.faults[kind] += 1

    def _kill(self, kinds, plan):
        targets = dict(zip(KILLS, [self.nodes, self.replicas, self.workers], strict=True))
        victims = []
        for kind in kinds:
            if not (alive := [target for target in targets[kind] if target not in victims]):
                plan.append(kind)
                continue
            time.sleep(self.rng.uniform(0, 0.05))
            victims.append(self.rng.choice(alive))
            victims[-1].kill()
            self.faults[kind] += 1
        for victim in victims:
            victim.start()

    def _await_progress(self):
        for worker, count in [(worker, worker.answer_count()) for worker in self.workers]:
            wait_until(
                lambda worker=worker, count=count: worker.answer_count() > count,
                "each worker is answered again",
                PATIENCE_SECONDS,
            )
        with self.home.client() as redis:
            self.snapshots |= {int(redis.hget(KEY, "base"))} - {0}


def echo(port, seconds):
    """A fault: relay the request, and let a copy of it reach a replica a little later."""

    def send(*request):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        with closing(connection), suppress(OSError, http.client.HTTPException):
            connection.request(*request)
            connection.getresponse().read()

    def fault(exchange):
        request = exchange.command, exchange.path, exchange.body, dict(exchange.headers)
        timer = threading.Timer(seconds, send, request)
        timer.daemon = True
        timer.start()
        proxy.relay(exchange)

    return fault


def check_sync(url, workers, step, params):
    """Each round counted each worker once, and every reply left its worker on a calm run's bits."""
    marks = np.bincount(np.arange(step) % CELLS, minlength=CELLS)
    np.testing.assert_array_equal(params["tally"], [marks] * WORKERS)
    calm = asyncio.run(calm_digests(url, step))
    assert digest(params) == calm[step]
    for answer in (answer for worker in workers for answer in worker.answers()):
        assert answer["applied"], answer
        assert answer["digest"] == calm[answer["step"]], answer


async def calm_digests(url, rounds):
    with Client(url) as client:
        _, params = join(client, "calm", "sync", 0)
    digests = [digest(params)]
    async with AsyncClient(url) as client:
        sessions = [await client.session("calm", worker=rank) for rank in range(WORKERS)]
        for number in range(rounds):
            steps = [s.step(gradient(params, rank, number)) for rank, s in enumerate(sessions)]
            deltas, *_ = await asyncio.gather(*steps)
            params = {name: array + deltas[name] for name, array in params.items()}
            digests.append(digest(params))
    return digests


def check_async(workers, step, params):
    """A gradient counted as its reply said; or at most once, if its worker died before that."""
    assert params["tally"].sum() == step
    for worker, tally in zip(workers, params["tally"], strict=True):
        applied = {answer["answered"]: answer["applied"] for answer in worker.answers()}
        fewest, most = np.zeros((2, CELLS))
        for number in worker.sent():
            fewest[number % CELLS] += applied.get(number, False)
            most[number % CELLS] += applied.get(number, True)
        np.testing.assert_array_equal(tally, np.clip(tally, fewest, most))


def run(mode, faults, seed, shards=1, cluster=False):
    """Raises if anything went wrong. Returns the run's figures."""
    began = time.monotonic()
    with ExitStack() as stack:
        storm = Storm(stack, mode, seed, shards, cluster)
        storm.rage(faults)
        url = storm.calm_down()
        with Client(url) as client:
            session = client.session(ID)
            info, params = session.info(), session.params()
        if mode == "sync":
            check_sync(url, storm.workers, info["step"], params)
        else:
            check_async(storm.workers, info["step"], params)
        gradients = sum(member["gradients"] for member in info["roster"]["members"])
        assert gradients == params["tally"].sum()
        for replica in storm.replicas:
            assert not replica.log.partition("Traceback")[2][:3000]
    return {
        **{kind: storm.faults[kind] for kind in SHARES},
        "faults": storm.faults.total(),
        "gradients": gradients,
        "snapshots seen": len(storm.snapshots),
        "seconds": round(time.monotonic() - began),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["sync", "async"])
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shards", type=int, default=1)
    parser.add_argument("--cluster", action="store_true")
    for name, figure in run(**vars(parser.parse_args())).items():
        print(f"{figure:>8,}  {name}")

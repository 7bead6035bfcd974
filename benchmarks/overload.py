"""The service's memory under a crowd of good and bad callers, and with many idle sessions.

    python -m benchmarks.overload [crowd | idle | gpt2]

The crowd meets a service that the kernel holds to 2 GiB of data, with the limits that it would
derive from so much. Linux only.
"""

import argparse
import logging
import random
import re
import resource
import socket
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Barrier

import httpx
import numpy as np

from benchmarks.deployment import local
from benchmarks.layouts import LAYOUTS
from gradwire import Client
from gradwire_service.server.memory import memory_limits
from tests.operations.tools import RAW, SAFETENSORS, begun, connect, head, read_metrics
from tests.support.service import Service

MIB, CAP = 1 << 20, 2 << 30
LR = 2**-10
ADAM = {"name": "adam", "lr": LR}
# Parameters in each good caller's session. Together they need more than the cache holds.
RAW_SIZES = [1_000] * 60 + [100_000] * 16 + [1_000_000] * 8 + [6_000_000] * 8
JSON_SIZES = [100_000] * 8
SIZES = RAW_SIZES + JSON_SIZES
BAD_CALLERS = {"oversized": 30, "truncated": 30, "stalled": 30, "not reading": 10}


def memory(service: Service, field: str) -> float:
    """In MiB. VmRSS is what it holds now, and VmHWM the most that it ever has."""
    return (
        int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{service.pid}/status").read_text())[1])
        / 1024
    )


def train(service: Service, number: int, start: Callable[[], float]) -> int:
    """Step until the time is up, check the result, and say how many steps there were."""
    gradient = np.resize(np.float32([1, -2, 3]), SIZES[number])
    params, steps, until = np.zeros_like(gradient), 0, start()
    with Client(service.url, patience=600) as client, connect(service) as http:
        session = client.session(f"s{number}")
        while not steps or time.monotonic() < until:
            if number < len(RAW_SIZES):
                session.update({"w": params}, {"w": gradient})
            else:
                params += json_step(http, f"s{number}", steps, gradient)
            steps += 1
            time.sleep(0.1)
        assert http.get(f"/v1/sessions/s{number}").json()["step"] == steps
        assert np.array_equal(client.session(f"s{number}").params()["w"], params)
    # Under a constant gradient, each of Adam's steps is -lr times its sign.
    np.testing.assert_allclose(params, -LR * steps * np.sign(gradient), rtol=1e-4)
    return steps


def json_step(http: httpx.Client, id: str, step: int, gradient: np.ndarray) -> np.ndarray:
    body = {"step": step, "grads": {"w": gradient.tolist()}}
    while (reply := http.post(f"/v1/sessions/{id}/step", json=body)).status_code == 429:
        time.sleep(float(reply.headers["Retry-After"]))
    return np.float32(reply.raise_for_status().json()["deltas"]["w"])


def misbehave(service: Service, kind: str, start: Callable[[], float]) -> int:
    """Aimed at the good callers' sessions, where any trace would spoil a result."""
    requests, until = 0, start()
    while time.monotonic() < until:
        size = random.choice(sorted(set(SIZES)))
        path = f"/v1/sessions/s{random.choice([n for n, s in enumerate(SIZES) if s == size])}"
        length, headers = 4 * size, random.choice([RAW, SAFETENSORS, {}])
        if kind == "not reading":
            data = head("GET", f"{path}/checkpoint")
        elif kind == "oversized":
            data = head("POST", f"{path}/step", 1 << 40, headers) + bytes(length // 2)
        else:
            data = head("POST", f"{path}/step", length, headers) + bytes(length - 1)
        with suppress(ConnectionError, TimeoutError), begun(service, data) as line:
            if kind == "not reading":
                time.sleep(max(0, min(45, until - time.monotonic())))
            elif kind != "truncated":
                line.recv(1, socket.MSG_PEEK)
        requests += 1
        time.sleep(1)
    return requests


def crowd(seconds: float) -> None:
    everyone, counts = Barrier(len(SIZES) + sum(BAD_CALLERS.values())), Counter[str]()

    def start() -> float:
        """Wait for the other callers, and give the time at which to stop."""
        everyone.wait()
        return time.monotonic() + seconds

    flags = [f"--{name.replace('_', '-')}={bound}" for name, bound in memory_limits(CAP).items()]
    with local("memory", *flags) as (service, _), connect(service) as http:
        resource.prlimit(service.pid, resource.RLIMIT_DATA, (CAP, CAP))
        with Client(service.url) as client:
            for number, size in enumerate(SIZES):
                client.create({"w": np.zeros(size, np.float32)}, id=f"s{number}", optimizer=ADAM)
        with ThreadPoolExecutor(everyone.parties) as pool:
            callers = [
                (f"steps of {size:,} values", pool.submit(train, service, number, start))
                for number, size in enumerate(SIZES)
            ] + [
                (f"{kind} requests", pool.submit(misbehave, service, kind, start))
                for kind in Counter(BAD_CALLERS).elements()
            ]
        for what, caller in callers:
            counts[what] += caller.result()
        for name, count in read_metrics(http).items():
            if name.startswith("replies_total"):
                counts[f"replies with {name.split()[1]}"] = int(count)
        for what, count in counts.items():
            print(f"{count:8,} {what}")
        peak, errors = memory(service, "VmHWM"), service.log.count('"level": "error"')
    print(f"All {len(SIZES)} sessions are right, and {errors} errors were logged.")
    print(f"Peak memory: {peak:,.0f} of {CAP // MIB:,} MiB")
    sys.exit(bool(errors) or peak > CAP / MIB)


def idle(sessions: int) -> None:
    gradient = np.ones(1000, np.float32)
    with local() as (service, redis), Client(service.url) as client, redis.client() as store:
        for number in range(1, sessions + 1):
            client.create(gradient, optimizer=ADAM).step(gradient)
            if number in (1, sessions // 5, sessions):
                held, stored = memory(service, "VmRSS"), store.info("memory")["used_memory"] / MIB
                print(f"{number:6,} sessions: service {held:.0f} MiB, Redis {stored:.0f} MiB")
        service.restart()
        print(f"After a restart: service {memory(service, 'VmRSS'):.0f} MiB")


def gpt2() -> None:
    params = {name: np.zeros(shape, np.float32) for name, shape in LAYOUTS["gpt2"].items()}
    grads = {name: np.ones_like(values) for name, values in params.items()}
    with local() as (service, redis), Client(service.url) as client, redis.client() as store:
        session = client.create(params, optimizer=ADAM)
        for _ in range(steps := 10):
            session.update(params, grads)
        assert all(np.allclose(values, -LR * steps) for values in params.values())
        held, stored = memory(service, "VmHWM"), store.info("memory")["used_memory_peak"] / MIB
    print(f"Peak memory with default limits: service {held:,.0f} MiB, Redis {stored:,.0f} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", nargs="?", choices=["crowd", "idle", "gpt2"], default="crowd")
    parser.add_argument("--seconds", type=float, default=60, help="how long the crowd calls")
    parser.add_argument("--sessions", type=int, default=10_000, help="how many are left idle")
    arguments = parser.parse_args()
    logging.getLogger("gradwire").setLevel(logging.ERROR)  # The client warns of each long resend.
    runs = {
        "crowd": lambda: crowd(arguments.seconds),
        "idle": lambda: idle(arguments.sessions),
        "gpt2": gpt2,
    }
    runs[arguments.what]()

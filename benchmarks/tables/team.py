"""What running it for a team costs: tokens and quotas in a step, and a backup."""

import subprocess
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from benchmarks.deployment import STORES, local
from benchmarks.layouts import parameter_count
from benchmarks.peers.caller import random_arrays
from benchmarks.tables import Rows
from benchmarks.timing import interleaved_means_ms
from benchmarks.two_hosts import python_module
from gradwire import Client

_PLAIN, _LIMITED = "secret-of-plain", "secret-of-limited"
_QUOTAS = "max_sessions=10 max_stored_bytes=100GB max_in_flight_bytes=1GB"
_NAMES = {"GRADWIRE_TOKENS": f"plain:{_PLAIN},limited:{_LIMITED} {_QUOTAS}"}
_CALLERS = "No token", "A name's", "A name's, with all three quotas", "A worker's"
_CALLS_A_TURN = {"linear": 200, "char-gpt": 18, "resnet18": 9}
_STORED = [("linear", 500), ("resnet18", 4)]


def by_token() -> Rows:
    with local() as (anonymous, _), local(env=_NAMES) as (guarded, _):
        columns = [_steps_ms(anonymous.url, guarded.url, layout) for layout in _CALLS_A_TURN]
    return [["ms a step", *_CALLS_A_TURN], *map(list, zip(_CALLERS, *columns, strict=True))]


def backups() -> Rows:
    rows: Rows = [["Sessions under AdamW", "Store", "MB", "`backup`, s", "`restore`, s"]]
    for layout, count in _STORED:
        for store in ("durable", "sqlite"):
            rows.append([f"{count} of `{layout}`", STORES[store], *_backup(layout, count, store)])
    return rows


def _steps_ms(anonymous: str, guarded: str, layout: str) -> list[float]:
    steps, grads = [], random_arrays(layout)
    ways = (anonymous, None, False), (guarded, _PLAIN, False), (guarded, _LIMITED, False)
    with ExitStack() as stack:
        for url, token, is_worker in [*ways, (guarded, _PLAIN, True)]:
            client, params = stack.enter_context(Client(url, token)), random_arrays(layout)
            session = client.create(params, optimizer="adamw")
            stack.callback(session.delete)
            if is_worker:
                guest = Client(url, session.create_token("worker")["token"])
                session = stack.enter_context(guest).session(session.id)
                session.load(params)
            steps.append(partial(session.update, params, grads))
        turns = 4 if parameter_count(layout) > 1_000_000 else 16
        return interleaved_means_ms(steps, _CALLS_A_TURN[layout], turns)


def _backup(layout: str, count: int, store: str) -> list[float]:
    """The file's size, and the time of each command. It is restored into a new service."""
    with TemporaryDirectory() as folder:
        file = Path(folder, "backup.zip")
        with local(store) as (service, _), Client(service.url) as client:
            for _ in range(count):
                params = random_arrays(layout)
                client.create(params, optimizer="adamw").update(params, random_arrays(layout))
            saving = _seconds("backup", file, service.url)
        with local(store) as (service, _):
            return [file.stat().st_size / 1e6, saving, _seconds("restore", file, service.url)]


def _seconds(command: str, file: Path, url: str) -> float:
    began = perf_counter()
    arguments = python_module("gradwire_service", command, str(file), "--url", url)
    subprocess.run(arguments, check=True, capture_output=True)
    return perf_counter() - began

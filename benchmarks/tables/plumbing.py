"""Each piece of our own plumbing, beside the library that could replace it."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import safetensors.numpy as safetensors_library
from uvicorn.loops.auto import auto_loop_factory

from benchmarks.deployment import local, redis_server
from benchmarks.layouts import LAYOUTS
from benchmarks.peers.caller import random_arrays
from benchmarks.plumbing import loaders, redis_py, stock_uvicorn
from benchmarks.steps import stepping
from benchmarks.tables import Cell, Rows
from benchmarks.timing import interleaved_means_ms
from benchmarks.two_hosts import SOURCES, python_module
from gradwire import Client
from gradwire.protocol import safetensors
from gradwire_service.store.journal import Chunk, SessionKey
from gradwire_service.store.redis.journal import RedisJournal

_CHUNK_BYTES = 1_000_000


class Effort(NamedTuple):
    """How much to measure. Each mapping gives an input's calls in one turn."""

    turns: int
    steps: dict[str, int]
    chunks: dict[int, int]
    updates: dict[str, int]
    files: dict[str, int]
    cold_starts: int


# A large model's snapshots come every 8 or 9 steps, so 9 turns of 10 steps hold ten or more.
_FULL = Effort(
    turns=9,
    steps={"linear": 300, "resnet18": 10},
    chunks={1: 100, 64: 3},
    updates={"linear": 20_000, "resnet18": 10},
    files={"2000-small": 10, "resnet18": 5},
    cold_starts=3,
)


def plumbing(effort: Effort = _FULL) -> Rows:
    http, redis, client = _whole_steps(effort)
    return [
        ["Means", "Ours", "Library", "Library / ours"],
        *http,
        *redis,
        *_chunks(effort),
        *client,
        *_kernel_starts(effort),
        *_kernel_calls(effort),
        *_files(effort),
    ]


def _whole_steps(effort: Effort) -> tuple[Rows, Rows, Rows]:
    """Gradwire as it is, and with each of three pieces replaced. Each has a Redis to itself."""
    launchers = {
        "HTTP protocol": python_module(stock_uvicorn.__name__),
        "Redis socket": python_module(redis_py.__name__),
        "Client's socket": python_module("gradwire_service"),
    }
    rows: dict[str, Rows] = {piece: [] for piece in launchers}
    with ExitStack() as stack:
        clients = []
        for launcher in python_module("gradwire_service"), *launchers.values():
            service, _ = stack.enter_context(local(launcher=launcher, env={"PYTHONPATH": SOURCES}))
            clients.append(stack.enter_context(Client(service.url)))
        clients[-1].link.uses_own_sockets = False
        for layout, calls in effort.steps.items():
            with ExitStack() as sessions:
                steps = [sessions.enter_context(stepping(client, layout)) for client in clients]
                ours, *others = interleaved_means_ms(steps, calls, effort.turns)
            for piece, theirs in zip(rows, others, strict=True):
                rows[piece].append(_row(f"{piece}: ms a step, `{layout}`", ours, theirs))
    # A client falls back to httpx by itself, on a reply that its socket cannot read.
    if not all(client.link.uses_own_sockets for client in clients[:-1]):
        raise RuntimeError("A client that should have used its own socket used httpx.")
    return tuple(rows.values())


def _chunks(effort: Effort) -> Rows:
    """A step only writes, so reading back is timed on the journal alone."""
    rows = []
    with redis_server() as redis, asyncio.Runner(loop_factory=auto_loop_factory()) as runner:
        journals = RedisJournal(redis.url), RedisJournal(redis.url)
        ways = nullcontext(), redis_py.in_place_of_our_socket()
        for journal, way in zip(journals, ways, strict=True):
            with way:
                runner.run(journal.open(lambda _: None))
        for count, calls in effort.chunks.items():
            with _staged(runner, journals, count) as reads:
                label = f"Redis socket: ms to read back {count} MB"
                rows.append(_row(label, *interleaved_means_ms(reads, calls, effort.turns)))
        for journal in journals:
            runner.run(journal.close())
    return rows


@contextmanager
def _staged(
    runner: asyncio.Runner, journals: Sequence[RedisJournal], count: int
) -> Iterator[list[Callable[[], object]]]:
    """Stores `count` chunks, and yields a function for each journal that reads them all."""
    key, data = SessionKey("benchmark", "chunks"), np.random.default_rng(0).bytes(_CHUNK_BYTES)
    chunks = [Chunk(f"{count}-{index}", _CHUNK_BYTES) for index in range(count)]
    runner.run(journals[0].stage(key, [(chunk.name, memoryview(data)) for chunk in chunks]))
    buffers = [bytearray(count * _CHUNK_BYTES) for _ in journals]

    def read(journal: RedisJournal, into: bytearray) -> None:
        runner.get_loop().run_until_complete(journal.fetch(key, chunks, memoryview(into)))

    yield [partial(read, *pair) for pair in zip(journals, buffers, strict=True)]
    if any(buffer != data * count for buffer in buffers):
        raise RuntimeError("The chunks did not come back as they were stored.")


def _kernel_starts(effort: Effort) -> Rows:
    cold, warm = {"ours": [], "cfunc": []}, {"ours": [], "jit": []}
    with TemporaryDirectory() as cache:
        for number in range(effort.cold_starts):
            for loader, starts in cold.items():
                starts.append(loaders.start(loader, f"{cache}/{number}", watch=True))
        filled = f"{cache}/0"
        loaders.start("jit", filled)
        for _ in range(effort.turns):
            for loader, starts in warm.items():
                starts.append(loaders.start(loader, filled))
    figures = {
        "ms to the first update, warm cache": (warm, "ms"),
        "MiB resident by then": (warm, "resident_mib"),
        "ms to the first update, empty cache": (cold, "ms"),
        "ms of the longest stall meanwhile": (cold, "longest_stall_ms"),
    }
    return [
        _row(
            f"Kernel loader: {label}",
            *(fmean(getattr(start, field) for start in starts) for starts in runs.values()),
        )
        for label, (runs, field) in figures.items()
    ]


def _kernel_calls(effort: Effort) -> Rows:
    rows = []
    for layout, calls in effort.updates.items():
        gradient = loaders.random_gradient(layout)
        updates = [loader(gradient)[0] for loader in (loaders.ours, loaders.jit)]
        means = interleaved_means_ms(updates, calls, effort.turns)
        rows.append(_row(f"Kernel loader: ms an update, `{layout}`", *means))
    return rows


def _files(effort: Effort) -> Rows:
    rows = []
    for layout, calls in effort.files.items():
        tensors = dict(zip(LAYOUTS[layout], random_arrays(layout), strict=True))
        save = partial(safetensors_library.save, tensors)
        file = save()
        jobs = {
            "read": (partial(safetensors.load, file), partial(safetensors_library.load, file)),
            "write": (partial(safetensors.dump, tensors), save),
            "write and join": (partial(_joined, tensors), save),
        }
        for job, ways in jobs.items():
            means = interleaved_means_ms(ways, calls, effort.turns)
            rows.append(_row(f"safetensors: ms to {job}, `{layout}`", *means))
    return rows


def _joined(tensors: dict[str, np.ndarray]) -> bytes:
    return b"".join(safetensors.dump(tensors))


def _row(label: str, ours: float, theirs: float) -> list[Cell]:
    return [label, ours, theirs, f"{theirs / ours:.2f}x"]

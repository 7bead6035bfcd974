"""Times rounds of Gradwire and of its peer. Call these inside a private network."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.layouts import parameter_count
from benchmarks.sharded import stores
from benchmarks.sharded.replicas import replicas_on
from benchmarks.sharded.worker import Gradwire, Method, Seat, Worker
from benchmarks.training.crew import Crew, crew_on
from benchmarks.training.switch import Links, address, limited, switched_hosts
from gradwire import Client

RATE = "100mbit"
PLACEMENTS = {
    "fast": "one Redis on a fast network of its own",
    "cluster": "a Redis Cluster on the same links, with a node for each shard",
}
BUCKETS = (1, 16)
"""The all-reduce is tried in each way. With 4 workers, others up to 64 gain less than 1%."""

_GRADIENTS_PER_SNAPSHOT = 8
_FEWEST_PARAMETERS_OF_A_LARGE_MODEL = 2_000_000


class Setup(NamedTuple):
    """There is a replica for each shard. `rate` is each host's, each way, or None for no limit."""

    workers: int = 4
    shards: int = 1
    store: str = "fast"
    rate: str | None = RATE


class Result(NamedTuple):
    """Times are the slowest worker's. Bytes are for one round, over all of the store's nodes."""

    rounds_ms: list[float]
    to_store_bytes: int = 0
    from_store_bytes: int = 0

    @property
    def mean_ms(self) -> float:
        return fmean(self.rounds_ms)


def time_gradwire(
    setup: Setup, layouts: Iterable[str], rounds: int | None = None
) -> dict[str, Result]:
    """The result for each layout. By default, the rounds are a few whole snapshot cycles."""
    workers, shards, placement, rate = setup
    cycle = math.ceil(_GRADIENTS_PER_SNAPSHOT / workers)
    nodes = shards if placement == "cluster" else 0
    with ExitStack() as stack:
        hosts = stack.enter_context(switched_hosts(Links(workers + shards + nodes, None)))
        servers = [(address(number), host) for number, host in enumerate(hosts)][workers:]
        replicas = dict(servers[:shards])
        crew = stack.enter_context(crew_on(hosts[:workers], Worker))
        if nodes:
            store = stack.enter_context(stores.cluster_on(dict(servers[shards:])))
        else:
            store = stack.enter_context(stores.on_fast_network(list(replicas.values())))
        method = Gradwire(stack.enter_context(replicas_on(replicas, store.url)), shards)

        def run(layout: str) -> Result:
            count = rounds or cycle * math.ceil(_fewest_rounds(layout) / cycle)
            # A store is slower until its second snapshot, so get there before the links are slow.
            with _joined(crew, method, layout):
                crew.tell_all(Worker.rounds_ms, 2 * cycle)
            # Join again, since a client chooses how to send by the speeds that it has seen.
            with _joined(crew, method, layout), limited(hosts, rate):
                _warm_up(crew, layout)
                before, times, after = store.traffic(), _slowest(crew, count), store.traffic()
            with Client(method.urls) as client:  # Or its last snapshot would slow the next run.
                client.session(layout).delete()
            moved = ((end - start) // count for start, end in zip(before, after, strict=True))
            return Result(times, *moved)

        return {layout: run(layout) for layout in layouts}


def time_all_reduce(
    setup: Setup,
    layouts: Iterable[str],
    rounds: int | None = None,
    buckets: Sequence[int] = BUCKETS,
) -> dict[str, dict[int, Result]]:
    """The result for each layout and each number of buckets."""
    from benchmarks.sharded.all_reduce import AllReduce  # torch is slow to import.

    with switched_hosts(Links(setup.workers, setup.rate)) as hosts, crew_on(hosts, Worker) as crew:

        def run(layout: str, buckets: int) -> Result:
            with (
                TemporaryDirectory() as folder,
                _joined(crew, AllReduce(f"{folder}/meeting", buckets), layout),
            ):
                _warm_up(crew, layout)
                return Result(_slowest(crew, rounds or _fewest_rounds(layout)))

        return {layout: {count: run(layout, count) for count in buckets} for layout in layouts}


def best_way(ways: dict[int, Result]) -> tuple[int, Result]:
    """The number of buckets with which the all-reduce was fastest, and that result."""
    return min(ways.items(), key=lambda way: way[1].mean_ms)


@contextmanager
def _joined(crew: Crew, method: Method, layout: str) -> Iterator[None]:
    seats = [Seat(rank, len(crew), layout) for rank in range(len(crew))]
    crew.tell_each(Worker.start, [(method, seat) for seat in seats])
    yield
    if len(set(crew.tell_all(Worker.digest))) > 1:
        raise RuntimeError(f"The workers of {method} ended with different bits.")
    crew.tell_all(Worker.stop)


def _warm_up(crew: Crew, layout: str) -> None:
    """TCP and the client both adapt to the links."""
    crew.tell_all(Worker.rounds_ms, 1 if _is_large(layout) else 2)


def _slowest(crew: Crew, rounds: int) -> list[float]:
    return max(crew.tell_all(Worker.rounds_ms, rounds), key=sum)


def _fewest_rounds(layout: str) -> int:
    """A round that waits seconds for the links hardly varies, so few of those are timed."""
    return 2 if _is_large(layout) else 12


def _is_large(layout: str) -> bool:
    return parameter_count(layout) >= _FEWEST_PARAMETERS_OF_A_LARGE_MODEL

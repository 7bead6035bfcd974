"""Parameter servers as Ray actors: for one caller, for many apart, and for workers in rounds."""

import asyncio
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from benchmarks.peers.adamw import AdamW, best_step_ms
from benchmarks.peers.caller import Arrays, Caller
from benchmarks.peers.ray_cluster import CALLER, SERVER, ray_cluster
from benchmarks.peers.ray_workers import Worker
from benchmarks.timing import per_second

Actors = Sequence[Any]


def _get(references: Any) -> Any:
    import ray  # Only once `ray_cluster` has set it up.

    return ray.get(references)


class RoundServer(AdamW):
    """Steps on the mean of a round's gradients, which a driver hands over all at once."""

    def step_round(self, *gradients: Arrays) -> Arrays:
        means = []
        for first, *rest in zip(*gradients, strict=True):
            mean = first.copy()
            for grad in rest:
                mean += grad
            mean /= len(gradients)
            means.append(mean)
        return AdamW.step_arrays(self, means)


class BarrierServer(RoundServer):
    """The same, called by the workers themselves: each call waits until the round is full."""

    async def expect(self, count: int) -> None:
        self._count = count
        self._open_round()

    def _open_round(self) -> None:
        self._gradients: list[Arrays] = []
        self._result: asyncio.Future[Arrays] = asyncio.Future()

    async def step_arrays(self, grads: Arrays) -> Arrays:
        result = self._result
        self._gradients.append(grads)
        if len(self._gradients) == self._count:
            result.set_result(self.step_round(*self._gradients))
            self._open_round()
        return await result


def _reset(actors: Actors, *way: object) -> None:
    _get([actor.reset.remote(*way) for actor in actors])


def _workers_call(workers: Actors, servers: Actors, steps: int) -> None:
    pairs = zip(workers, servers, strict=True)
    _get([worker.loop.remote(server, steps) for worker, server in pairs])


def _driver_calls(callers: Sequence[Caller], servers: Actors, steps: int) -> None:
    """One process plays every caller, with a request in flight to each server."""

    def send(caller: Caller, server: Any) -> Any:
        return server.step_arrays.remote(caller.message())

    replies = [send(*pair) for pair in zip(callers, servers, strict=True)]
    for left in reversed(range(steps)):
        for index, (caller, server) in enumerate(zip(callers, servers, strict=True)):
            caller.load(_get(replies[index]))
            if left:
                replies[index] = send(caller, server)


def _driver_chains(workers: Actors, server: Any, rounds: int) -> None:
    """The driver passes references between the actors, and never waits until the end."""
    params = None
    for _ in range(rounds):
        params = server.step_round.remote(*[each.gradient_at.remote(params) for each in workers])
    _get([worker.gradient_at.remote(params) for worker in workers])


def step_ms(layouts: Iterable[str], seconds: float) -> dict[str, float]:
    with ray_cluster() as spawn:
        server = spawn(AdamW, SERVER)

        def exchange(grads: Arrays) -> Arrays:
            return _get(server.step_arrays.remote(grads))

        reset = partial(_reset, [server])
        return {layout: best_step_ms(layout, seconds, reset, exchange) for layout in layouts}


def steps_per_second(layouts: Iterable[str], seconds: float, count: int) -> dict[str, float]:
    """The steps of `count` callers together, each with an actor of its own."""
    with ray_cluster() as spawn:
        servers = [spawn(AdamW, SERVER) for _ in range(count)]
        workers = [spawn(Worker, CALLER) for _ in range(count)]

        def best(layout: str, packed: bool) -> float:
            _reset([*servers, *workers], layout, packed)
            callers = [Caller(layout, packed) for _ in servers]
            ways = partial(_workers_call, workers), partial(_driver_calls, callers)
            return count * max(per_second(partial(way, servers), seconds) for way in ways)

        return {layout: max(best(layout, False), best(layout, True)) for layout in layouts}


def rounds_per_second(layouts: Iterable[str], seconds: float, count: int) -> dict[str, float]:
    """The synchronous rounds of `count` workers on one parameter server."""
    with ray_cluster() as spawn:
        plain, barrier = spawn(RoundServer, SERVER), spawn(BarrierServer, SERVER)
        workers = [spawn(Worker, CALLER) for _ in range(count)]
        _get(barrier.expect.remote(count))
        ways = (
            partial(_driver_chains, workers, plain),
            partial(_workers_call, workers, [barrier] * count),
        )

        def best(layout: str, packed: bool) -> float:
            _reset([plain, barrier, *workers], layout, packed)
            return max(per_second(way, seconds) for way in ways)

        return {layout: max(best(layout, False), best(layout, True)) for layout in layouts}

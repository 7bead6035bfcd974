"""A process on each of several hosts, which calls the methods that its leader names."""

import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn

from benchmarks.training.switch import DEVICE
from benchmarks.two_hosts import Host


class Crew:
    """An order is a function of a worker. Its results come in the order of the hosts."""

    def __init__(self, workers: list[Connection]) -> None:
        self._workers = workers

    def __len__(self) -> int:
        return len(self._workers)

    def tell_all(self, order: Callable[..., Any], *arguments: object) -> list[Any]:
        return self.tell_each(order, [arguments] * len(self))

    def tell_each(self, order: Callable[..., Any], arguments: Iterable[tuple]) -> list[Any]:
        for worker, own in zip(self._workers, arguments, strict=True):
            worker.send((order, *own))
        # Read them as they come, since the others would wait a long time for one that failed.
        answers: dict[Connection, Any] = {}
        while waiting := [worker for worker in self._workers if worker not in answers]:
            try:
                answers |= {worker: worker.recv() for worker in wait(waiting)}
            except EOFError:
                raise RuntimeError("A worker failed. Its traceback is above.") from None
        return [answers[worker] for worker in self._workers]


@contextmanager
def crew_on(hosts: Sequence[Host], new_worker: Callable[[], object]) -> Iterator[Crew]:
    """Call this before torch has computed anything: it forks."""
    forking, workers = multiprocessing.get_context("fork"), []
    with ExitStack() as stack:
        for host in hosts:
            ours, theirs = forking.Pipe()
            with theirs, host.entered():
                process = forking.Process(target=_obey, args=(new_worker, theirs))
                process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            workers.append(ours)
        yield Crew(workers)


def _obey(new_worker: Callable[[], object], leader: Connection) -> NoReturn:
    os.environ["GLOO_SOCKET_IFNAME"] = DEVICE
    os.dup2(2, 1)  # Libraries print what they like, and standard output is kept for results.
    worker = new_worker()
    while True:
        order, *arguments = leader.recv()
        leader.send(order(worker, *arguments))

"""Workers on their links and a service on the switch, started once for any number of runs."""

import multiprocessing
import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection, wait
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from uuid import uuid4

from benchmarks.deployment import local
from benchmarks.training.methods import Method, Seat
from benchmarks.training.switch import SWITCH_IP, Links, switched_hosts
from benchmarks.training.worker import Stretch, Worker, obey
from gradwire import Client

# DDP arranges its buckets in the second step, and PowerSGD begins in the third.
_WARM_UP_STEPS = 3


class Run(NamedTuple):
    """A new model is trained for the first `steps` of a schedule of `length`, or else all of it."""

    method: Method
    steps: int
    length: int | None = None
    seed: int = 0
    evaluate_at: frozenset[int] = frozenset()


class Result(NamedTuple):
    """Times are the slowest worker's. Bytes are a mean over workers, for each step."""

    mean_ms: float
    median_ms: float
    worst_ms: float
    sent_bytes: int
    received_bytes: int
    losses: dict[int, float]
    """The held-out loss, by the number of steps before it."""


def warm_up_steps(method: Method) -> int:
    """Whole periods, so that every kernel is loaded and every connection has been used."""
    return -(-_WARM_UP_STEPS // method.period) * method.period


class Team:
    def __init__(self, links: Links, workers: list[Connection], port: int) -> None:
        self._links, self._workers, self._url = links, workers, f"http://{SWITCH_IP}:{port}"

    def run(self, run: Run) -> Result:
        """The warm-up and the evaluations are left out of the times and the bytes."""
        method, steps, length, seed, evaluations = run
        warm_up = warm_up_steps(method)
        if steps <= warm_up:
            raise ValueError(f"{steps} steps leave none to time after a warm-up of {warm_up}.")
        done, timed, losses = 0, [], {}
        with self._joined(method, seed, length or steps):
            for pause in sorted({warm_up, steps, *evaluations}):
                stretches = self._tell_all(Worker.train, pause - done)
                if pause > warm_up:
                    timed.append(stretches)
                if pause in evaluations:
                    losses[pause] = sum(self._tell_all(Worker.share_of_loss))
                done = pause
        return _summary(timed, losses)

    @contextmanager
    def _joined(self, method: Method, seed: int, length: int) -> Iterator[None]:
        with TemporaryDirectory() as folder, Client(self._url) as client:
            run_id = uuid4().hex
            for rank, worker in enumerate(self._workers):
                seat = Seat(rank, self._links, run_id, f"{folder}/meeting", self._url)
                worker.send((Worker.start, seat, method, seed, length))
            self._answers()
            yield
            self._tell_all(Worker.stop)
            for session in client.sessions():  # Or its last snapshot would slow the next run.
                client.session(session["id"]).delete()

    def _tell_all(self, order: Callable[..., Any], *arguments: object) -> list[Any]:
        for worker in self._workers:
            worker.send((order, *arguments))
        return self._answers()

    def _answers(self) -> list[Any]:
        # Read them as they come, since the others would wait a long time for one that failed.
        answers: dict[Connection, Any] = {}
        while waiting := [worker for worker in self._workers if worker not in answers]:
            try:
                answers |= {worker: worker.recv() for worker in wait(waiting)}
            except EOFError:
                raise RuntimeError("A worker failed. Its traceback is above.") from None
        return [answers[worker] for worker in self._workers]


@contextmanager
def team_on(links: Links, store: str = "memory") -> Iterator[Team]:
    """Call this inside a private network, and before torch has computed anything: it forks."""
    forking, workers = multiprocessing.get_context("fork"), []
    with ExitStack() as stack:
        for host in stack.enter_context(switched_hosts(links)):
            ours, theirs = forking.Pipe()
            with theirs:
                process = forking.Process(target=obey, args=(host.namespace, theirs))
                process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            workers.append(ours)
        service, _ = stack.enter_context(local(store, "--host", "0.0.0.0", "--allow-anonymous"))
        yield Team(links, workers, service.port)


def _summary(timed: list[list[Stretch]], losses: dict[int, float]) -> Result:
    slowest = (max((stretch.steps_ms for stretch in each), key=sum) for each in timed)
    times = [time for some in slowest for time in some]
    stretches = [stretch for each in timed for stretch in each]
    steps = sum(len(stretch.steps_ms) for stretch in stretches)
    return Result(
        statistics.fmean(times),
        statistics.median(times),
        max(times),
        sum(stretch.sent_bytes for stretch in stretches) // steps,
        sum(stretch.received_bytes for stretch in stretches) // steps,
        losses,
    )

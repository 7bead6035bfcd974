"""Workers on their links and a service on the switch, started once for any number of runs."""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import NamedTuple
from uuid import uuid4

from benchmarks.deployment import local
from benchmarks.training.crew import Crew, crew_on
from benchmarks.training.methods import Method, Seat
from benchmarks.training.switch import SWITCH_IP, Links, switched_hosts
from benchmarks.training.worker import Stretch, Worker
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
    def __init__(self, links: Links, crew: Crew, port: int) -> None:
        self._links, self._crew, self._url = links, crew, f"http://{SWITCH_IP}:{port}"

    def run(self, run: Run) -> Result:
        """The warm-up and the evaluations are left out of the times and the bytes."""
        method, steps, length, seed, evaluations = run
        warm_up = warm_up_steps(method)
        if steps <= warm_up:
            raise ValueError(f"{steps} steps leave none to time after a warm-up of {warm_up}.")
        done, timed, losses = 0, [], {}
        with self._joined(method, seed, length or steps):
            for pause in sorted({warm_up, steps, *evaluations}):
                stretches = self._crew.tell_all(Worker.train, pause - done)
                if pause > warm_up:
                    timed.append(stretches)
                if pause in evaluations:
                    losses[pause] = sum(self._crew.tell_all(Worker.share_of_loss))
                done = pause
        return _summary(timed, losses)

    @contextmanager
    def _joined(self, method: Method, seed: int, length: int) -> Iterator[None]:
        with TemporaryDirectory() as folder, Client(self._url) as client:
            run_id = uuid4().hex
            seats = [
                Seat(rank, self._links, run_id, f"{folder}/meeting", self._url)
                for rank in range(self._links.workers)
            ]
            self._crew.tell_each(Worker.start, [(seat, method, seed, length) for seat in seats])
            yield
            self._crew.tell_all(Worker.stop)
            for session in client.sessions():  # Or its last snapshot would slow the next run.
                client.session(session["id"]).delete()


@contextmanager
def team_on(links: Links, store: str = "memory") -> Iterator[Team]:
    """Call this inside a private network, and before torch has computed anything: it forks."""
    with (
        switched_hosts(links) as hosts,
        crew_on(hosts, Worker) as crew,
        local(store, "--host", "0.0.0.0", "--allow-anonymous") as (service, _),
    ):
        yield Team(links, crew, service.port)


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

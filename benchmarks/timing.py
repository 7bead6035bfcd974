"""The clocks that every contender is timed by."""

import statistics
from collections.abc import Callable
from time import perf_counter

SECONDS = 1.5
WARM_UP_CALLS = 3
FEWEST_CALLS = 7


def samples_ms(
    step: Callable[[], object], seconds: float = SECONDS, fewest: int = FEWEST_CALLS
) -> list[float]:
    """Warm `step` up, then time each call for `seconds`, or longer if the calls are slow."""
    for _ in range(WARM_UP_CALLS):
        step()
    samples: list[float] = []
    began = perf_counter()
    while len(samples) < fewest or perf_counter() - began < seconds:
        before = perf_counter()
        step()
        samples.append(1000 * (perf_counter() - before))
    return samples


def median_ms(
    step: Callable[[], object], seconds: float = SECONDS, fewest: int = FEWEST_CALLS
) -> float:
    return statistics.median(samples_ms(step, seconds, fewest))


def per_second(repeat: Callable[[int], object], seconds: float = SECONDS) -> float:
    """The rate of whatever `repeat(n)` does n times, from the first run that lasts `seconds`.

    This is for work spread over processes, which must agree beforehand on how much to do.
    """
    repeat(WARM_UP_CALLS)
    count = FEWEST_CALLS
    while True:
        before = perf_counter()
        repeat(count)
        elapsed = perf_counter() - before
        if elapsed >= seconds:
            return count / elapsed
        count = int(count * min(1.3 * seconds / elapsed, 10))

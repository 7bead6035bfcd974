"""The clocks that every contender is timed by."""

import statistics
from collections.abc import Callable, Sequence
from time import perf_counter

SECONDS = 1.5
WARM_UP_CALLS = 2
WARM_UP_TURNS = 2
FEWEST_CALLS = 4


def samples_ms(
    step: Callable[[], object], seconds: float = SECONDS, fewest: int = FEWEST_CALLS, cycle: int = 1
) -> list[float]:
    """Warm `step` up, then time each call for `seconds`, or longer if the calls are slow.

    The number of calls is a multiple of `cycle`, so a pause that comes so often has its true share.
    """
    for _ in range(WARM_UP_CALLS):
        step()
    samples: list[float] = []
    began = perf_counter()
    while len(samples) < fewest or len(samples) % cycle or perf_counter() - began < seconds:
        before = perf_counter()
        step()
        samples.append(1000 * (perf_counter() - before))
    return samples


def mean_ms(
    step: Callable[[], object], seconds: float = SECONDS, fewest: int = FEWEST_CALLS
) -> float:
    return statistics.fmean(samples_ms(step, seconds, fewest))


def interleaved_means_ms(
    contenders: Sequence[Callable[[], object]], calls: int, turns: int
) -> list[float]:
    """Each contender's mean time for a call, over `turns` turns of `calls` calls after a warm-up.

    They take turns in an order that reverses each time, so that a drift in the machine's speed
    falls on all alike.
    """
    seconds, order = [0.0] * len(contenders), list(enumerate(contenders))
    for turn in range(-WARM_UP_TURNS, turns):
        for place, contender in order:
            before = perf_counter()
            for _ in range(calls):
                contender()
            if turn >= 0:
                seconds[place] += perf_counter() - before
        order.reverse()
    return [1000 * total / (calls * turns) for total in seconds]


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

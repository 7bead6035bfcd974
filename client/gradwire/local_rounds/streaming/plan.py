"""Which tensors each fragment has, and after which local steps it is sent and merged."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from numbers import Integral, Real
from typing import Any

from gradwire.protocol.errors import Invalid, quoted


@dataclass(frozen=True)
class Plan:
    """The fragments take turns, at even distances. A round ends with the last one's turn.

    Turns count from 0 at the start of the run, so `turn % fragments` is the fragment.
    """

    local_steps: int
    fragments: int
    delay: int
    mix: float | None

    def steps_before(self, turn: int) -> int:
        """How many local steps the run has had when the previous turn's fragment is sent."""
        return -(-turn * self.local_steps // self.fragments)

    def gap(self, turn: int) -> int:
        """The local steps from the previous turn to this one."""
        return self.steps_before(turn + 1) - self.steps_before(turn)

    def check_fits(self, tensors: int) -> None:
        if self.fragments > tensors:
            raise Invalid(
                f"fragments is {self.fragments}, but the model shares only {tensors} tensors, "
                "and a tensor is never split."
            )

    def split(self, sizes: Sequence[int]) -> list[range]:
        """The places of each fragment's tensors: runs of about equal size, none of them empty.

        A run takes two numbers to name in a request, however many tensors it has.
        """
        sums, runs, first = [0, *accumulate(sizes)], [], 0
        for left in range(self.fragments, 1, -1):
            target = sums[first] + (sums[-1] - sums[first]) / left
            stop = bisect_left(sums, target, first + 1, len(sizes) - left + 1)
            if stop > first + 1 and target - sums[stop - 1] < sums[stop] - target:
                stop -= 1
            runs.append(range(first, stop))
            first = stop
        return [*runs, range(first, len(sizes))]


def plan_of(local_steps: Any, fragments: Any, delay: Any, mix: Any) -> Plan | None:
    """The plan for the caller's arguments, or None if `sync` alone is to end its rounds."""
    fragments, delay = _count("fragments", fragments, 1), _count("delay", delay, 0)
    if mix is not None and not (isinstance(mix, Real) and 0 <= float(mix) < 1):
        raise Invalid(f"mix must be at least 0 and less than 1, not {quoted(mix)}.")
    if local_steps is None:
        if fragments > 1 or delay or mix is not None:
            raise Invalid(
                "fragments, delay and mix need local_steps, the number of steps in a round. "
                "Give it, and call step() after each of them."
            )
        return None
    local_steps = _count("local_steps", local_steps, 1)
    if fragments > local_steps:
        raise Invalid(
            f"fragments is {fragments}, but a round has only {local_steps} local_steps, "
            "and each fragment needs one of its own."
        )
    if delay > (gap := local_steps // fragments):
        raise Invalid(
            f"delay is {delay}, but a fragment must be merged before the next is sent, "
            f"so it can be at most local_steps // fragments, which is {gap}."
        )
    return Plan(local_steps, fragments, delay, None if mix is None else float(mix))


def _count(name: str, value: Any, least: int) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise Invalid(f"{name} must be a whole number from {least} up, not {quoted(value)}.")
    return int(value)

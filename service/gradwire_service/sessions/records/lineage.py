"""Checks a stamp of any age, with one number for each process that has written to the session."""

import msgspec

WRITER_DIGITS = 8
"""A commit's id starts with the name of its writer, which has this many digits."""
_WRITERS_KEPT = 1024


class Lineage(msgspec.Struct, frozen=True):
    """Stands in for the stamps that are too old for the ledger to list.

    A store can lose only the end of a writer's commits. So a stamp is from this history if its
    writer reached that step, or a later one, in this history.
    """

    last_steps: dict[str, int] = {}
    """By writer, in rising order of step."""
    start: int = 0
    stop: int = 0
    """Every writer of the steps from `start` up to `stop` is known."""

    def plus(self, step: int, stamp: str) -> "Lineage":
        steps, start = self.last_steps.copy(), self.start if step == self.stop else step
        steps.pop(writer := stamp[:WRITER_DIGITS], None)
        steps[writer] = step
        if len(steps) > _WRITERS_KEPT:
            start = max(start, steps.pop(next(iter(steps))) + 1)
        return Lineage(steps, start, step + 1)

    def holds(self, step: int, stamp: str) -> bool | None:
        """None if that can no longer be told."""
        if step <= self.last_steps.get(stamp[:WRITER_DIGITS], -1):
            return True
        return False if self.start <= step < self.stop else None

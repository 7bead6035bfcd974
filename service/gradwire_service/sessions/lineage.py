"""Checks a stamp of any age, with one number for each process that has written to the session."""

import msgspec

from gradwire_service.sessions.names import writer_of

_WRITERS_KEPT = 1024


class Lineage(msgspec.Struct):
    """Stands in for the stamps that are too old for the ledger to list.

    A store can lose only the end of a writer's commits. So a stamp is from this history if its
    writer reached that step, or a later one, in this history.
    """

    last_steps: dict[str, int] = {}
    """By writer, in rising order of step."""
    start: int = 0
    stop: int = 0
    """Every writer of the steps from `start` up to `stop` is known."""

    def add(self, step: int, stamp: str) -> None:
        if step != self.stop:
            self.start = step
        self.stop, writer = step + 1, writer_of(stamp)
        self.last_steps.pop(writer, None)
        self.last_steps[writer] = step
        if len(self.last_steps) > _WRITERS_KEPT:
            forgotten = self.last_steps.pop(next(iter(self.last_steps)))
            self.start = max(self.start, forgotten + 1)

    def holds(self, step: int, stamp: str) -> bool | None:
        """None if that can no longer be told."""
        if step <= self.last_steps.get(writer_of(stamp), -1):
            return True
        return False if self.start <= step < self.stop else None

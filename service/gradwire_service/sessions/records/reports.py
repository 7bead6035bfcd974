"""Which numbered reports of a metric a session has had, so that each counts once."""

from gradwire_service.sessions.records.base import Frozen, Natural


class Reports(Frozen, frozen=True):
    count: Natural = 0
    """One more than the highest number so far."""
    skipped: list[tuple[int, int]] = []
    """The latest ranges of numbers that a later one overtook. They may still come."""

    def has(self, report: int) -> bool:
        return report < self.count and not any(a <= report < b for a, b in self.skipped)

    def plus(self, report: int, ranges_kept: int) -> "Reports":
        ranges = [*self.skipped, (self.count, report)]
        around = [r for a, b in ranges for r in ((a, min(b, report)), (max(a, report + 1), b))]
        skipped = [(a, b) for a, b in around if a < b][-ranges_kept:]
        return Reports(max(self.count, report + 1), skipped)

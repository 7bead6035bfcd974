"""Bookkeeping for work that is done on a vector a stretch at a time, in any order."""

from bisect import bisect_left, bisect_right

Span = tuple[int, int]


class Spans:
    """A set of positions, kept as the sorted edges of its runs."""

    def __init__(self) -> None:
        self._edges: list[int] = []

    def missing(self, start: int, stop: int) -> list[Span]:
        """The stretches from `start` to `stop` that are not in the set."""
        first, last = bisect_right(self._edges, start), bisect_left(self._edges, stop)
        edges = [start, *self._edges[first:last], stop] if start < stop else []
        # An odd number of edges up to `start` means that it lies inside a run.
        return list(zip(edges[first % 2 :: 2], edges[first % 2 + 1 :: 2], strict=False))

    def add(self, start: int, stop: int) -> None:
        if start < stop:
            first, last = bisect_left(self._edges, start), bisect_right(self._edges, stop)
            self._edges[first:last] = [start] * (1 - first % 2) + [stop] * (1 - last % 2)

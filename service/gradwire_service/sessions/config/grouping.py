"""Which group each tensor belongs to. A group takes tensors by exact name or by fnmatch pattern."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import accumulate

import numpy as np

from gradwire.protocol.errors import Invalid, quoted, suggestion
from gradwire.protocol.layout import Indices, Layout

_WILDCARDS = re.compile(r"[*?]|\[.*\]", re.DOTALL)


class Grouping:
    def __init__(self, layout: Layout, matches: list[list[str]]) -> None:
        """`matches` has each group's names and patterns."""
        self.matches = matches
        self.group_of: Indices = np.full(len(layout), len(matches), np.int64)
        """The first group that matches each tensor, or the number of groups if none does."""
        self._layout = layout
        self._unmatched: list[tuple[int, str]] = []
        self._shadowed: list[tuple[int, int]] = []
        names = Names(layout.names if matches else [])
        for place, texts in enumerate(matches):
            matched: set[int] = set()
            for text in texts:
                # An exact name is never a pattern, so a name such as "w[0]" matches itself alone.
                found = [layout.index[text]] if text in layout.index else names.matching(text)
                matched.update(found)
                if not found:
                    self._unmatched.append((place, text))
            tensors = np.fromiter(matched, np.int64)
            takers = np.minimum(self.group_of[tensors], place)
            self.group_of[tensors] = takers
            # A catch-all at the end may well find nothing left. A narrower group is misplaced.
            if place not in takers and 0 < len(matched) < len(layout):
                self._shadowed.append((place, int(takers.min())))

    def check(self, before: "Grouping | None") -> None:
        """Refuse what would have no effect, unless the session had it `before`."""
        unmatched = {text for _, text in before._unmatched} if before else set()
        for place, text in self._unmatched:
            if text not in unmatched:
                raise Invalid(
                    f"groups.{place}: {quoted(text)} matches no tensor. Correct it or leave it "
                    f"out; {suggestion(text, self._layout.names)}"
                )
        shadowed = [before.matches[place] for place, _ in before._shadowed] if before else []
        for place, earlier in self._shadowed:
            if self.matches[place] not in shadowed:
                raise Invalid(
                    f"groups.{place} gets no tensor, since the first match wins and "
                    f"groups.{earlier} is before it. Put the narrower group first, or merge them."
                )


class Names:
    """Searches all names as one text, so that a pattern is tried only where it could match."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._text = "".join(names)
        self._ends = list(accumulate(map(len, names)))

    def matching(self, pattern: str) -> list[int]:
        plain = max(_WILDCARDS.split(pattern), key=len)
        places = self._holding(plain) if plain else range(len(self._names))
        return [place for place in places if fnmatchcase(self._names[place], pattern)]

    def _holding(self, plain: str) -> Iterator[int]:
        start = 0
        while (found := self._text.find(plain, start)) >= 0:
            yield (place := bisect_right(self._ends, found))
            start = self._ends[place]

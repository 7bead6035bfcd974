"""Takes the session's new weights while the model trains, and merges them into it later."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np

from gradwire.local_rounds.start import RoundStart, copies
from gradwire.protocol.layout import Array, Packed

Anchors = dict[int, Array]
"""For each tensor that awaits a merge, the values from which the model has trained on.

They are the model's own as they were sent or, for a tensor that was not, the session's old ones.
"""


class StreamStart(RoundStart):
    """The session's weights, from which each fragment's next difference is taken."""

    _anchors: Anchors | None = None

    def anchors_of(self, places: range) -> Anchors:
        return {place: self.model.arrays[place].copy() for place in places}

    @contextmanager
    def holding_back(self, anchors: Anchors) -> Iterator[None]:
        """Within this, a reply leaves the model alone, and adds what it changes to `anchors`."""
        self._anchors = anchors
        try:
            yield
        finally:
            self._anchors = None

    def writes(self, packed: Packed, replace: bool) -> Iterable[Any]:
        if (anchors := self._anchors) is not None:
            for place, values in packed.selection.split(packed.values):
                start = self._starts[place]
                if place not in anchors and not (replace and np.array_equal(start, values)):
                    anchors[place] = start.astype(self.types[place])
        return super().writes(packed, replace)

    def copies_into_model(self) -> Iterable[Any]:
        return super().copies_into_model() if self._anchors is None else ()

    def note_dropped_gradient(self) -> None:
        """The model has trained on from the old weights, so the merge must not keep that."""
        self.is_void = True

    def merges(self, sent: range, anchors: Anchors, mix: float | None) -> Iterable[Any]:
        """An iterable that merges the weights that were held back, without running Python code."""
        model, types, targets, values = self.model, list(self.types), [], []
        for place, anchor in anchors.items():
            new, own = self._starts[place], model.arrays[place]
            # A variance plus the change that it has had meanwhile could be negative.
            if place in self.averaged:
                if place not in sent:
                    continue
                value = new
            elif place in sent and mix is not None:
                value = new - mix * np.subtract(new, own, dtype=new.dtype)
            else:
                anchor = anchor.astype(own.dtype, copy=False)
                value = new - np.subtract(anchor, own, dtype=new.dtype)
            targets.append(own)
            values.append(value)
            types[place] = own.dtype
        return chain(copies(targets, values), model.write_back(), self._set_flags(types, False))

"""One update, described for the kernels."""

from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gradwire.protocol.layout import Array, Selection
from gradwire_service.optim.kernels.abi import CStruct, SegmentTable, pack_options
from gradwire_service.optim.rule import Rule


def segment_table(selection: Selection) -> CStruct:
    """A selection, as a kernel's argument."""
    segments = np.ascontiguousarray(selection.segments, np.int64)
    tensors = np.ascontiguousarray(selection.tensors, np.int64)
    sparse = np.zeros(len(selection.layout), np.uint8)
    sparse[list(selection.rows)] = 1
    is_row = sparse[segments[:, 0]]
    return CStruct(SegmentTable(segments, len(segments), tensors, len(tensors), is_row))


class RuleParts:
    """The `parts` of all the groups' rules, in one list. Muon has two: itself and an AdamW."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules: list[Rule] = []
        self.firsts: list[int] = []  # For each group, the index of its first part.
        self._sources: list[tuple[int, float]] = []
        for group, rule in enumerate(rules):
            self.firsts.append(len(self.rules))
            for part, multiple in rule.parts():
                self.rules.append(part)
                self._sources.append((group, multiple))
        self.options = b"".join(map(pack_options, self.rules))

    def rates(self, of_groups: Sequence[float]) -> bytes:
        rates = [of_groups[group] * multiple for group, multiple in self._sources]
        return array("d", rates).tobytes()


class Plan(NamedTuple):
    """All of an update but its gradient. It is valid until the optimizer is reconfigured."""

    selection: Selection
    elementwise: bool  # Whether ranges can be previewed on their own.
    segments: CStruct
    parts: RuleParts
    options: bytes  # Each part's, packed.
    rates: bytes  # A float64 for each part.
    clip_value: float
    clip_factor: float
    memory: CStruct


class Solution(NamedTuple):
    """What BLAS or LAPACK gave, to be recorded: another CPU might round it differently."""

    arrays: Mapping[str, Array]  # Flat, in the layout's dtype. Empty if there is nothing to record.
    damping: float | None

"""One update, described for the kernels."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gradwire.protocol.layout import Array, Selection
from gradwire_service.optim.kernels.abi import Covered, Record, pack_options
from gradwire_service.optim.rule import Rule


class Coverage:
    """A selection, in the kernels' terms."""

    def __init__(self, selection: Selection) -> None:
        self.selection = selection
        segments = np.ascontiguousarray(selection.segments, np.int64)
        tensors = np.ascontiguousarray(selection.tensors, np.int64)
        sparse = np.zeros(len(selection.layout), np.uint8)
        sparse[list(selection.rows)] = 1
        self.record = Record(
            Covered(segments, len(segments), tensors, len(tensors), sparse[segments[:, 0]])
        )


class Parts:
    """The groups' rules as the rules that do the work: Muon, for one, is itself and an AdamW."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules: list[Rule] = []
        self.firsts: list[int] = []
        self._sources: list[tuple[int, float]] = []
        for group, rule in enumerate(rules):
            self.firsts.append(len(self.rules))
            for part, multiple in rule.parts():
                self.rules.append(part)
                self._sources.append((group, multiple))
        self.options = b"".join(map(pack_options, self.rules))
        self._rates = struct.Struct(f"{len(self.rules)}d")

    def pack_rates(self, rates: Sequence[float]) -> bytes:
        return self._rates.pack(*[rates[group] * multiple for group, multiple in self._sources])

    def unpack_rates(self, packed: bytes) -> tuple[float, ...]:
        return self._rates.unpack(packed)


class Plan(NamedTuple):
    """All of an update but its gradient. It holds until the optimizer is reconfigured."""

    selection: Selection
    elementwise: bool  # Whether ranges can be previewed on their own.
    coverage: Coverage
    parts: Parts
    rates: bytes
    clip_value: float
    clip_factor: float
    memory: Record


class Solution(NamedTuple):
    """What BLAS or LAPACK gave, to be recorded: another CPU might round it differently."""

    arrays: Mapping[str, Array]  # Flat, in the layout's dtype. Empty if there is nothing to record.
    damping: float | None

"""The rules' state, in a few flat arrays."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from gradwire.protocol.layout import Array, Layout, Shape
from gradwire_service.optim.box import Box
from gradwire_service.optim.matrix_rule import MatrixRule
from gradwire_service.optim.rule import Rule, Slot

_CACHE_LINE = 64


class Piece(NamedTuple):
    """One tensor's share of a slot."""

    slot: Slot
    shape: Shape
    is_scalar: bool


def summary_shapes(rule: Rule, shape: Shape) -> dict[str, Shape]:
    return rule.summaries(shape) if isinstance(rule, MatrixRule) else {}


def pieces_of(rule: Rule, shape: Shape) -> list[Piece]:
    return [
        *(Piece(slot, shape, False) for slot in rule.slots if slot.used),
        *(Piece(slot, (), True) for slot in (*rule.scalars, *rule.shared)),
        *(Piece(Slot(name), own, False) for name, own in summary_shapes(rule, shape).items()),
    ]


def aligned_zeros(size: int, dtype: np.dtype[Any]) -> Array:
    """Zeros that start on a cache line, so that vector loads do not straddle two."""
    raw = np.zeros(size * dtype.itemsize + _CACHE_LINE, np.uint8)
    return raw[-raw.ctypes.data % _CACHE_LINE :][: size * dtype.itemsize].view(dtype)


class SlotArrays:
    """Each slot is one range of `values` or `scalars`, with its tensors in layout order."""

    def __init__(self, layout: Layout, rules: Sequence[Rule], params: Array) -> None:
        """`rules` has one rule for each tensor."""
        self._layout = layout
        self._pieces: dict[str, dict[int, Piece]] = {}
        # Many tensors share a rule and a shape.
        known: dict[tuple[int, Shape], tuple[list[Piece], dict[str, Shape]]] = {}
        self._summary_shapes: list[dict[str, Shape]] = []
        for tensor, (rule, shape) in enumerate(zip(rules, layout.shapes, strict=True)):
            if (kind := (id(rule), shape)) not in known:
                known[kind] = pieces_of(rule, shape), summary_shapes(rule, shape)
            pieces, summaries = known[kind]
            self._summary_shapes.append(summaries)
            for piece in pieces:
                self._pieces.setdefault(piece.slot.name, {})[tensor] = piece
        # A tensor's state carries over within a family of rules, while its shapes stay the same.
        families = [rule.family or rule.name for rule in rules]
        self._meanings = list(zip(families, self._summary_shapes, strict=True))
        self.steps = np.zeros(len(layout), np.int64)
        self.starts: dict[tuple[str, int], int] = {}
        self.arrays: dict[str, Array] = {"step": self.steps}
        self.values = self._allocate(layout.dtype, scalars=False)
        self.scalars = self._allocate(np.dtype(np.float64), scalars=True)
        self._params = params

    def _allocate(self, dtype: np.dtype[Any], *, scalars: bool) -> Array:
        ranges, end = {}, 0
        for name, pieces in sorted(self._pieces.items()):
            if next(iter(pieces.values())).is_scalar == scalars:
                end = start = end + -end % (_CACHE_LINE // dtype.itemsize)
                for tensor, piece in pieces.items():
                    self.starts[name, tensor] = end
                    end += math.prod(piece.shape)
                ranges[name] = slice(start, end)
        memory = aligned_zeros(end, dtype)
        self.arrays |= {name: memory[place] for name, place in ranges.items()}
        return memory

    def view(self, name: str, tensor: int) -> Array:
        piece, start = self._pieces[name][tensor], self.starts[name, tensor]
        memory = self.scalars if piece.is_scalar else self.values
        return memory[start : start + math.prod(piece.shape)].reshape(piece.shape)

    def summaries_of(self, tensor: int) -> dict[str, Array]:
        """A tensor's state of any shape, in order of name."""
        return {name: self.view(name, tensor) for name in sorted(self._summary_shapes[tensor])}

    def named_arrays(self) -> dict[str, Array]:
        names = self._layout.names
        steps = {f"step/{name}": self.steps[tensor, ...] for tensor, name in enumerate(names)}
        return steps | {f"{slot}/{names[t]}": self.view(slot, t) for slot, t in self.starts}

    def starts_of(self, name: str, tensors: list[int]) -> list[int]:
        """Where this slot starts for each of these tensors, or 0 if they do not keep it."""
        return list(map(self.starts.get, zip(repeat(name), tensors), repeat(0)))

    def is_laid_out_as(self, other: "SlotArrays") -> bool:
        return self._meanings == other._meanings and self.starts == other.starts

    def start_from(self, old: "SlotArrays | None") -> None:
        """Copies each slot that `old` has with the same meaning, and initialises the others."""
        for name, tensor in self.starts:
            slot = self._pieces[name][tensor].slot
            if (
                old
                and (name, tensor) in old.starts
                and old._meanings[tensor] == self._meanings[tensor]
            ):
                self.view(name, tensor)[...] = old.view(name, tensor)
                self.steps[tensor] = old.steps[tensor]
            elif slot.is_point:
                self.view(name, tensor)[...] = tensor_view(self._layout, self._params, tensor)
            elif slot.fill:
                self.view(name, tensor)[...] = slot.fill

    def move_points(self, values: Array) -> None:
        """Restarts the points of those parameters that `values` is about to change."""
        for name, tensor in self._points:
            old, new = (tensor_view(self._layout, w, tensor) for w in (self._params, values))
            np.copyto(self.view(name, tensor), new, where=new != old)

    def confine_points(self, box: Box) -> None:
        for name, tensor in self._points:
            low, high = (tensor_view(self._layout, side, tensor) for side in box)
            np.clip(point := self.view(name, tensor), low, high, out=point)

    @cached_property
    def _points(self) -> list[tuple[str, int]]:
        return [(name, t) for name, t in self.starts if self._pieces[name][t].slot.is_point]


def tensor_view(layout: Layout, flat: Array, tensor: int) -> Array:
    start = layout.offsets[tensor]
    return flat[start : start + layout.sizes[tensor]].reshape(layout.shapes[tensor])

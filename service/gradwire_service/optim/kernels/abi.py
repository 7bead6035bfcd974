"""What Python and the kernels agree on. Every field of every record here is eight bytes wide."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from gradwire.protocol.layout import Array
from gradwire_service.optim.rule import Rule

PREVIEW = 0  # Writes the delta to the stream.
APPLY = 1  # Changes the state and the parameters.
APPLY_SENT = 2  # The same, but the parameters move by the stream.
DRAFT = 3  # Writes what `Rule.update` returns to the stream.

MAX_SLOTS = 3
MAX_SCALARS = 2
OPTIONS_WIDTH = 16

_COMPILED = {"coefficients", "update", "advance", "elementwise", "clipped", "decays_itself"}

Pointer = Any  # An address in Python, and something to index in a kernel.


class Segment(NamedTuple):
    """A line of `Selection.segments`."""

    tensor: int
    offset: int
    start: int
    length: int


class Covered(NamedTuple):
    """A selection."""

    segments: Pointer
    segment_count: int
    tensors: Pointer
    tensor_count: int
    sparse: Pointer  # For each segment, 1 if it is a row.


class Placement(NamedTuple):
    """Who updates a tensor, and where its state is."""

    kernel: int
    part: int
    slot_shifts: tuple[int, ...]  # From a parameter's index to that of its value in `moments`.
    scalar_places: tuple[int, ...]


class Memory(NamedTuple):
    """An optimizer's arrays."""

    params: Pointer
    moments: Pointer
    scalars: Pointer
    steps: Pointer
    placements: Pointer


class Averages(NamedTuple):
    """The arrays of a moving average of the parameters; see `ema.py`."""

    params: Pointer
    values: Pointer
    ages: Pointer
    marks: Pointer
    first_rows: Pointer
    offsets: Pointer


class Variant(NamedTuple):
    """Names one compiled function."""

    source: type[Rule] | str  # A rule, or a function in `passes.py`.
    used_slots: tuple[bool, ...]
    dtype: str

    @classmethod
    def of(cls, rule: Rule, dtype: np.dtype[Any]) -> Variant:
        return cls(kernel_class(type(rule)), tuple(slot.used for slot in rule.slots), dtype.char)

    @property
    def label(self) -> str:
        name = self.source if isinstance(self.source, str) else self.source.__name__
        return "_".join([name, self.dtype, *(str(int(used)) for used in self.used_slots)])


@functools.cache
def kernel_class(rule: type[Rule]) -> type[Rule]:
    """The class that holds a rule's arithmetic: one that only changes defaults shares a kernel."""
    return next(base for base in rule.__mro__ if _COMPILED & vars(base).keys())


@functools.cache
def numeric_options(rule: type[Rule]) -> dict[str, int | None]:
    """The options that a kernel can read, with the length of those that are tuples."""
    defaults = {name: field.default for name, field in kernel_class(rule).model_fields.items()}
    return {
        name: len(default) if isinstance(default, tuple) else None
        for name, default in defaults.items()
        if isinstance(default, int | float) or (isinstance(default, tuple) and None not in default)
    }


def pack_options(rule: Rule) -> bytes:
    numbers: list[float] = []
    for name, length in numeric_options(type(rule)).items():
        numbers += getattr(rule, name) if length else [getattr(rule, name)]
    return struct.pack(f"{len(numbers)}d{8 * (OPTIONS_WIDTH - len(numbers))}x", *numbers)


class Record:
    """Numbers and the addresses of arrays, which it keeps alive, as one argument of a kernel."""

    def __init__(self, fields: Iterable[Array | int]) -> None:
        self._fields = list(fields)
        words = [f.ctypes.data if isinstance(f, np.ndarray) else f for f in self._fields]
        self._words = (ctypes.c_uint64 * len(words))(*words)
        self._as_parameter_ = ctypes.c_void_p(ctypes.addressof(self._words))


def address(values: Array, dtype: np.dtype[Any], size: int, *, written: bool = False) -> int:
    """Where a caller's array is, once it is sure that a kernel will stay inside it."""
    flags = values.flags
    if values.dtype != dtype or values.size < size or not flags.c_contiguous:
        raise ValueError(f"expected {size} contiguous {dtype}, not {values.size} {values.dtype}")
    if flags.writeable and values.size:  # Three times as quick as the general way.
        return ctypes.addressof(ctypes.c_char.from_buffer(values))  # type: ignore[arg-type]
    if written and values.size:
        raise ValueError("the array to be written is read-only")
    return values.ctypes.data

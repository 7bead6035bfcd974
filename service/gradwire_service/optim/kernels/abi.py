"""The arguments that Python passes to kernels. Every field of every struct is eight bytes wide."""

import ctypes
import functools
import math
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np

from gradwire.protocol.layout import Array, Indices
from gradwire_service.optim.matrix_rule import CompiledMatrixRule, Stack
from gradwire_service.optim.rule import Floats, Rule

PREVIEW = 0  # Writes the deltas, and changes nothing else.
APPLY = 1  # Changes the state and the parameters.
APPLY_SENT = 2  # The same, but the parameters move by the deltas that are passed in.
DRAFT = 3  # Writes what `Rule.update` returns in place of the deltas.

# The work of a refining kernel: either or both.
REFINE = 1  # Turns the drafts into deltas.
STORE_SUMMARIES = 2

# The size of the tiles in which bfloat16 matrices are multiplied: 16 of AVX-512's 32 registers.
TILE_ROWS = 8
PANEL = 32

MAX_SUMMARIES = 2
MAX_SLOTS = 3  # That `update` can change.
SLOT_PLACES = MAX_SLOTS + 1  # It can only read the last.
MAX_SCALARS = 2
OPTIONS_WIDTH = 16

# A subclass that sets none of these shares its parent's kernel.
_COMPILED = {"coefficients", "update", "advance", "elementwise", "clipped", "decays_itself"}
_COMPILED |= {"summarise_flat", "refine_flat"}

Pointer = Any  # An address in Python, and something to index in a kernel.


class Segment(NamedTuple):
    """A row of `Selection.segments`."""

    tensor: int
    offset: int
    start: int
    length: int


class SegmentTable(NamedTuple):
    """A `Selection`: the stretches of the layout that an update covers, and their tensors."""

    segments: Pointer
    segment_count: int
    tensors: Pointer
    tensor_count: int
    sparse: Pointer  # For each segment, 1 if it is a sparse row.


class Placement(NamedTuple):
    """Which kernel and part of a rule update a tensor, and where its state is."""

    kernel: int
    part: int
    slot_shifts: tuple[int, ...]  # From a parameter's index to that of its value in `slots`.
    scalar_places: tuple[int, ...]


class Memory(NamedTuple):
    """An optimizer's arrays."""

    params: Pointer
    slots: Pointer
    scalars: Pointer
    steps: Pointer
    placements: Pointer


class EmaArrays(NamedTuple):
    """The arrays of a moving average of the parameters; see `ema.py`."""

    params: Pointer
    values: Pointer
    ages: Pointer
    marks: Pointer
    first_rows: Pointer
    offsets: Pointer


class Geometry(NamedTuple):
    """A tensor's shape, and where its summaries are in `Memory.slots`."""

    shape: Stack
    summary_starts: tuple[int, ...]
    summary_sizes: tuple[int, ...]


class Iteration(NamedTuple):
    """The options of a Newton-Schulz iteration."""

    a: float
    b: float
    c: float
    eps: float
    steps: int


class MatrixJob(NamedTuple):
    """A matrix to orthogonalise in place, and then to multiply by `scale`."""

    start: int
    rows: int
    columns: int
    scale: float
    iteration: Iteration


ITERATION = np.dtype(list(Iteration.__annotations__.items()))
MATRIX_JOB = np.dtype(list((MatrixJob.__annotations__ | {"iteration": ITERATION}).items()))


def scratch_words(rows: Indices, columns: Indices) -> int:
    """What one thread needs to iterate on any of these: three copies of X, and three of XᵀX."""
    widths = (np.minimum(rows, columns) + PANEL - 1) // PANEL * PANEL
    return 3 * int(((rows + columns + 2 * TILE_ROWS) * widths).max()) // 2


class Variant(NamedTuple):
    """Names one compiled function."""

    source: type[Rule] | str  # A rule, or a function in `passes.py`.
    used_slots: tuple[bool, ...]
    dtype: str
    refines: bool = False  # A rule's refining kernel, and not its sweep.

    @classmethod
    def of(cls, rule: Rule, dtype: np.dtype[Any]) -> Self:
        return cls(kernel_class(type(rule)), tuple(slot.used for slot in rule.slots), dtype.char)

    @property
    def refining(self) -> Self | None:
        """The refining kernel that goes with this sweep, if its rule has one."""
        has_one = isinstance(self.source, type) and issubclass(self.source, CompiledMatrixRule)
        return self._replace(used_slots=(), refines=True) if has_one else None

    @property
    def label(self) -> str:
        name = self.source if isinstance(self.source, str) else self.source.__name__
        name += "_refine" if self.refines else ""
        return "_".join([name, self.dtype, *(str(int(used)) for used in self.used_slots)])


@functools.cache
def kernel_class(rule: type[Rule]) -> type[Rule]:
    """The class from which a rule's kernel is compiled."""
    return next(base for base in rule.__mro__ if _COMPILED & vars(base).keys())


@functools.cache
def numeric_options(rule: type[Rule]) -> dict[str, int | None]:
    """The options that a kernel can read, with the length of those that are tuples.

    A null inside a tuple is read as NaN.
    """
    defaults = {name: field.default for name, field in kernel_class(rule).model_fields.items()}
    if rule.step_values:
        defaults["step_values"] = rule.step_values
    return {
        name: len(default) if isinstance(default, tuple) else None
        for name, default in defaults.items()
        if isinstance(default, int | float | tuple)
    }


def pack_options(rule: Rule, step_values: Floats = ()) -> bytes:
    numbers: list[float] = []
    for name, length in numeric_options(type(rule)).items():
        values = getattr(rule, name) if length else [getattr(rule, name)]
        values = step_values if step_values and name == "step_values" else values
        numbers += [math.nan if value is None else value for value in values]
    return struct.pack(f"{len(numbers)}d{8 * (OPTIONS_WIDTH - len(numbers))}x", *numbers)


class CStruct:
    """A C struct of integers and array addresses, for a kernel. It keeps the arrays alive."""

    def __init__(self, fields: Iterable[Array | int]) -> None:
        self._fields = list(fields)
        words = [f.ctypes.data if isinstance(f, np.ndarray) else f for f in self._fields]
        self._words = (ctypes.c_uint64 * len(words))(*words)
        self._as_parameter_ = ctypes.c_void_p(ctypes.addressof(self._words))


def address(values: Array, dtype: np.dtype[Any], size: int, *, written: bool = False) -> int:
    """The array's address, after checking that a kernel can safely use `size` values of it."""
    flags = values.flags
    if values.dtype != dtype or values.size < size or not flags.c_contiguous:
        raise ValueError(f"expected {size} contiguous {dtype}, not {values.size} {values.dtype}")
    if flags.writeable and values.size:  # Three times as fast as `values.ctypes.data`.
        return ctypes.addressof(ctypes.c_char.from_buffer(values))  # type: ignore[arg-type]
    if written and values.size:
        raise ValueError("the array to be written is read-only")
    return values.ctypes.data

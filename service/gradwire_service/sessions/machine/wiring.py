"""What a session's `wire` does to its raw gradients, and to the deltas that come of them."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from gradwire.protocol import media
from gradwire.protocol.coding import Coding
from gradwire.protocol.errors import Invalid, quoted
from gradwire.protocol.layout import Array, Layout, Selection
from gradwire.protocol.slices import Slice
from gradwire.protocol.wire import Wire
from gradwire_service.sessions.arrays.vectors import Vector

_VARIANCES = ("var", "variance")  # How torch, Keras and Flax end the names of BatchNorm's.


class RawForm(NamedTuple):
    """What the bytes of a raw gradient stand for."""

    selection: Selection
    coding: Coding | None

    @property
    def is_divisible(self) -> bool:
        return self.coding is None or self.coding.is_divisible

    def blank(self) -> Vector:
        return Vector.blank(self.selection, self.coding)

    def expected(self, start: int, stop: int) -> tuple[int, int, str]:
        """The values in a stretch, the bytes that they take, and the name of their form."""
        size, dtype = stop - start, self.selection.layout.dtype
        if coding := self.coding:
            return size, coding.offset(stop) - coding.offset(start), coding.codec.name
        return size, size * dtype.itemsize, dtype.type.__name__  # `dtype.name` is slow.


class Wiring:
    """A session's codecs, bound to its layout. Without a `wire`, it changes nothing."""

    def __init__(self, layout: Layout, setting: Any, averaged: Array | None) -> None:
        self.wire = self.up, self.down = Wire.read(setting)
        self.codecs = [codec for codec in self.wire if codec]
        self.is_divisible = all(codec.is_divisible for codec in self.codecs)
        self._layout, self._averaged = layout, averaged

    def raw_form(self, skip: str, exact: str) -> RawForm:
        """The form that these fields of a request give its body."""
        layout = self._layout
        whole = layout.whole if isinstance(layout, Slice) else layout
        selection, marked = media.from_skip(whole, skip), media.from_places(whole, exact, "exact")
        if isinstance(layout, Slice):
            selection, marked = layout.narrowed(selection), layout.narrowed_mask(marked)
        return RawForm(selection, Coding(self.up, selection, marked) if self.up else None)

    def has_seams(self, selection: Selection) -> bool:
        """Whether a slice shares a block of a codec with another slice, and so goes in one part."""
        is_slice = isinstance(self._layout, Slice)
        return is_slice and any(any(Coding(codec, selection).seams) for codec in self.codecs)

    def rounds(self, gradients: Sequence[Vector]) -> bool:
        """Whether the deltas of these gradients are lossy.

        Where gradients have a codec too, a caller opts out by sending JSON or safetensors.
        """
        return self.down is not None and (not self.up or any(each.coded for each in gradients))

    def delta_coding(self, selection: Selection, gradients: Sequence[Vector]) -> Coding:
        """What came without loss goes back without loss."""
        assert self.down
        masks = [each.exact for each in gradients if each.exact is not None]
        if self._averaged is not None and (masks or not self.up):
            masks.append(self._averaged)
        return Coding(self.down, selection, reduce(np.logical_or, masks) if masks else None)

    def maker_of_zeros(self, gradient: Vector) -> Callable[[], Vector]:
        """Makes the deltas of a step that changes nothing, without keeping its values in memory."""
        selection = gradient.packed.selection
        is_lossy = self.rounds([gradient]) and not selection.rows
        coding = self.delta_coding(selection, [gradient]) if is_lossy else None
        return partial(Vector.zeros, selection, coding)

    def refuse_rounded_variances(self, gradient: Vector) -> None:
        if self._averaged is None or not gradient.coded:
            return
        rounded = self._averaged if gradient.exact is None else self._averaged & ~gradient.exact
        tensors = gradient.packed.selection.tensors
        for tensor in tensors[rounded[tensors]].tolist():
            if (name := self._layout.names[tensor]).lower().endswith(_VARIANCES):
                raise Invalid(
                    f"The wire's rounding could take the averaged variance {quoted(name)} below "
                    f"zero. List it in exact={tensor}, or send this step as safetensors or JSON."
                )

    def step_bytes(self, selection: Selection) -> int:
        """A gradient and its reply; if lossy, their coded forms and the rounding error too."""
        return (4 if self.codecs else 2) * selection.size * self._layout.dtype.itemsize

    def coded_bytes(self) -> int:
        """The larger of the whole model's two lossy forms, with averaged tensors exact."""
        everything = self._layout.everything
        return max((Coding(c, everything, self._averaged).nbytes for c in self.codecs), default=0)

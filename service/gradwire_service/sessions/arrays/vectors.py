"""A gradient, a delta or a sum of gradients, and the named arrays that store it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gradwire.protocol import buffers, media, packing, safetensors
from gradwire.protocol.codecs import codec_of
from gradwire.protocol.coding import Coding
from gradwire.protocol.layout import Array, Layout, Packed, Rows, Selection
from gradwire.protocol.safetensors import extra_entry
from gradwire_service.optim import EXTRAS

VALUES, FORM, EXACT = "values", "form", "exact"
CODED_DELTAS = "coded"
"""An event's array of bytes, for a codec whose encoding another CPU might not repeat."""
SOLVER = "solver/"
"""How the stored names of a solver's arrays start. Each has a dtype of its own."""


class Coded(NamedTuple):
    coding: Coding
    data: Array

    def span(self, start: int, stop: int) -> Array:
        return self.data[self.coding.offset(start) : self.coding.offset(stop)]


class Vector(NamedTuple):
    """Values for some or all of a layout's tensors. Once filled in, it never changes."""

    packed: Packed
    extras: Mapping[str, Array] = {}
    """Arrays that a rule needs beside the gradient, by name."""
    coded: Coded | None = None
    """The same values, in the lossy form in which they travel."""

    @classmethod
    def blank(cls, selection: Selection, coding: Coding | None = None) -> "Vector":
        packed = Packed(selection, buffers.empty(selection.size, selection.layout.dtype))
        coded = Coded(coding, buffers.empty(coding.nbytes)) if coding else None
        return cls(packed, {}, coded)

    @classmethod
    def zeros(cls, selection: Selection, coding: Coding | None = None) -> "Vector":
        """Zeros that will only be read, and so take no memory."""
        coded = Coded(coding, np.zeros(coding.nbytes, np.uint8)) if coding else None
        return cls(Packed(selection, np.zeros(selection.size, selection.layout.dtype)), {}, coded)

    @property
    def exact(self) -> Array | None:
        """Marks the layout's tensors that its lossy form holds without loss, if there are any."""
        return self.coded.coding.exact if self.coded else None

    @property
    def nbytes(self) -> int:
        extras = sum(extra.nbytes for extra in self.extras.values()) if self.extras else 0
        return self.packed.values.nbytes + extras

    def raw(self, start: int = 0, stop: int | None = None) -> memoryview:
        """The bytes of a raw body: all, or those that hold these values."""
        values = self.packed.values
        if stop is None:
            return self.coded.data.data if self.coded else values.view(np.uint8).data
        return buffers.as_bytes(self.coded.span(start, stop) if self.coded else values[start:stop])

    def decode(self, start: int, stop: int) -> None:
        """Bring the values in line with what was written to `raw`."""
        if coded := self.coded:
            coded.coding.decode(coded.span(start, stop), self.packed.values[start:stop], start)

    def stored_arrays(self, prefix: str = "") -> dict[str, Array]:
        """`values` is the raw body. Unless that says it all, `form` is a safetensors file."""
        selection, values = self.packed
        if selection.is_everything and not (self.extras or self.coded):
            return {prefix + VALUES: values}
        arrays = {str(tensor): rows for tensor, rows in sorted(selection.rows.items())}
        arrays |= {extra_entry(name): extra for name, extra in self.extras.items()}
        wire, data = (
            (self.coded.coding.codec.label, self.coded.data) if self.coded else ("", values)
        )
        form = b"".join(safetensors.dump(arrays, {"skip": media.to_skip(selection), "wire": wire}))
        stored = {prefix + VALUES: data, prefix + FORM: np.frombuffer(form, np.uint8)}
        if self.exact is not None:
            stored[prefix + EXACT] = np.packbits(self.exact)
        return stored

    @classmethod
    def stored_in(
        cls, arrays: Mapping[str, Array], layout: Layout, prefix: str = ""
    ) -> "Vector | None":
        if (data := arrays.get(prefix + VALUES)) is None:
            return None
        if (form := arrays.get(prefix + FORM)) is None:
            return cls(Packed(layout.everything, data.view(layout.dtype)))
        entries, notes = safetensors.load(form.data)
        extras = take_extras(entries)
        rows = {int(tensor): indices for tensor, indices in entries.items()}
        selection = Selection(layout, media.from_skip(layout, notes["skip"]).tensors, rows)
        if not notes["wire"]:
            return cls(Packed(selection, data.view(layout.dtype)), extras)
        if (exact := arrays.get(prefix + EXACT)) is not None:
            exact = np.unpackbits(exact, count=len(layout)).view(bool)
        coding = Coding(codec_of(notes["wire"]), selection, exact)
        vector = cls(cls.blank(selection).packed, extras, Coded(coding, data))
        vector.decode(0, selection.size)
        return vector

    def first_non_finite(self) -> str | None:
        """The name of the first tensor that holds NaN or infinity."""
        finite = np.isfinite(self.packed.values)
        return None if finite.all() else self.packed.selection.name_at(int(finite.argmin()))


def take_extras(entries: dict[str, Any]) -> dict[str, Array]:
    """Remove the extras from a safetensors file's entries, and return them by name."""
    names = [name for name in EXTRAS if isinstance(entries.get(extra_entry(name)), np.ndarray)]
    return {name: entries.pop(extra_entry(name)) for name in names}


def vector_of(
    layout: Layout, named: Mapping[str, Array | Rows], extras: Mapping[str, Array]
) -> Vector:
    """Pack a caller's tensors, and refuse any of the wrong name or shape."""
    packed, fitted = packing.pack(layout, named), {}
    for name, array in extras.items():
        packing.check_shape(name, array, shape := EXTRAS[name].shape(layout.size))
        fitted[name] = array.astype(np.float64).reshape(shape)
    return Vector(packed, fitted)

"""A gradient, delta or sum, and the sections of a payload that store it."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gradwire.protocol import buffers, media, safetensors
from gradwire.protocol.codecs import CODECS, Codec
from gradwire.protocol.layout import Array, Layout, Packed, Selection

VALUES, FORM = "values", "form"


class Coded(NamedTuple):
    wire: Codec
    data: Array

    def span(self, start: int, stop: int) -> Array:
        return self.data[self.wire.nbytes(start) : self.wire.nbytes(stop)]


class Vector(NamedTuple):
    packed: Packed
    hessian: Array | None = None
    coded: Coded | None = None
    """The same values, in the lossy form in which they travel."""

    @classmethod
    def blank(cls, selection: Selection, wire: Codec | None = None) -> "Vector":
        packed = Packed(selection, buffers.empty(selection.size, selection.layout.dtype))
        coded = Coded(wire, buffers.empty(wire.nbytes(selection.size))) if wire else None
        return cls(packed, None, coded)

    def raw(self, start: int = 0, stop: int | None = None) -> memoryview:
        """The bytes of a raw body: all, or those that hold these values."""
        values = self.packed.values
        if stop is None:
            return self.coded.data.data if self.coded else values.view(np.uint8).data
        return buffers.as_bytes(self.coded.span(start, stop) if self.coded else values[start:stop])

    def decode(self, start: int, stop: int) -> None:
        """Bring the values in line with what was written to `raw`."""
        if coded := self.coded:
            coded.wire.decode(coded.span(start, stop), self.packed.values[start:stop])

    def sections(self, prefix: str = "") -> dict[str, memoryview]:
        """`values` is the raw body. Unless that says it all, `form` is a safetensors file."""
        selection = self.packed.selection
        if selection.is_everything and self.hessian is None and not self.coded:
            return {prefix + VALUES: self.raw()}
        arrays = {str(tensor): rows for tensor, rows in sorted(selection.rows.items())}
        if self.hessian is not None:
            arrays[safetensors.extra_entry("hessian")] = self.hessian
        notes = {
            "skip": media.to_skip(selection),
            "wire": self.coded.wire.name if self.coded else "",
        }
        form = memoryview(b"".join(safetensors.dump(arrays, notes)))
        return {prefix + VALUES: self.raw(), prefix + FORM: form}

    @classmethod
    def stored_in(
        cls, sections: Mapping[str, Array], layout: Layout, prefix: str = ""
    ) -> "Vector | None":
        if (data := sections.get(prefix + VALUES)) is None:
            return None
        if (form := sections.get(prefix + FORM)) is None:
            return cls(Packed(layout.everything, data.view(layout.dtype)))
        arrays, notes = safetensors.load(form.data)
        hessian = arrays.pop(safetensors.extra_entry("hessian"), None)
        rows = {int(tensor): indices for tensor, indices in arrays.items()}
        selection = Selection(layout, media.from_skip(layout, notes["skip"]).tensors, rows)
        if not notes["wire"]:
            return cls(Packed(selection, data.view(layout.dtype)), hessian)
        vector = cls(cls.blank(selection).packed, hessian, Coded(CODECS[notes["wire"]], data))
        vector.decode(0, selection.size)
        return vector

    def first_non_finite(self) -> str | None:
        """The name of the first tensor that holds NaN or infinity."""
        finite = np.isfinite(self.packed.values)
        return None if finite.all() else self.packed.selection.name_at(int(finite.argmin()))

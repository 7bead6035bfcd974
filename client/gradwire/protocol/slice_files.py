"""One slice of a vector that has sparse rows, as a safetensors file.

`values` has the slice's packed values. `rows.PLACE` lists, for the sparse tensor at that place in
the layout, the rows that lie at least partly in the slice.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from gradwire.protocol import packing, safetensors
from gradwire.protocol.errors import Invalid, quoted
from gradwire.protocol.layout import Array, Indices, Packed, Selection
from gradwire.protocol.slices import Slice

VALUES, _ROWS = "values", "rows."


def dump(layout: Slice, packed: Packed) -> list[memoryview]:
    """`packed` is over the slice's pieces."""
    rows = {f"{_ROWS}{tensor}": own for tensor, own in layout.whole_rows(packed.selection).items()}
    return safetensors.dump({VALUES: packed.values, **rows})


def load(layout: Slice, whole: Selection, entries: Mapping[str, Array]) -> Packed:
    """The inverse of `dump`, given the tensors of the whole vector. It checks what it reads."""
    selection = layout.narrowed(Selection(whole.layout, whole.tensors, rows_in(whole, entries)))
    if VALUES not in entries:
        raise Invalid(f"A slice's file needs an entry called {VALUES}.")
    packing.check_shape(VALUES, entries[VALUES], (selection.size,))
    with np.errstate(over="ignore", invalid="ignore"):  # Overflow is reported later.
        return Packed(selection, entries[VALUES].reshape(-1).astype(layout.dtype))


def rows_in(whole: Selection, entries: Mapping[str, Array]) -> dict[int, Indices]:
    places = {f"{_ROWS}{tensor}": tensor for tensor in whole.tensors.tolist()}
    rows = {}
    for name in entries.keys() - {VALUES}:
        if name not in places or not (shape := whole.layout.shapes[places[name]]):
            raise Invalid(f"{quoted(name)} names no tensor of this gradient that has rows.")
        is_list = (given := entries[name]).ndim == 1 and given.dtype.kind in "iu"
        rows[places[name]] = own = given.astype(np.int64) if is_list else given
        if not is_list or (np.diff(own, prepend=-1, append=shape[0]) <= 0).any():
            raise Invalid(f"{quoted(name)} must be a rising list of rows from 0 to {shape[0] - 1}.")
    return rows


def joined_rows(each_slices: Sequence[Mapping[int, Indices]]) -> dict[int, Indices]:
    found = defaultdict(list)
    for rows in each_slices:
        for tensor, indices in rows.items():
            found[tensor].append(indices)
    return {tensor: np.unique(np.concatenate(rows)) for tensor, rows in found.items()}

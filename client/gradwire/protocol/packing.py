"""From named tensors to a packed vector and back."""

import math
from collections.abc import Mapping
from itertools import starmap
from typing import Any, cast

import numpy as np

from gradwire.protocol import buffers
from gradwire.protocol.errors import Invalid, quoted, suggestion
from gradwire.protocol.layout import Array, Layout, Packed, Rows, Selection, Shape
from gradwire.protocol.tensor_table import TensorTable

_REAL_KINDS = "fiuV"  # NumPy gives bfloat16 and float8 the kind V.
_FEWEST_AT_ONCE = 32  # Tensors. Fewer are faster to copy one by one.


def pack(layout: Layout, tensors: Mapping[str, Array | Rows]) -> Packed:
    """Check names and shapes, sum repeated rows, and copy the values into the layout's dtype."""
    is_long_table = isinstance(tensors, TensorTable) and len(tensors) >= _FEWEST_AT_ONCE
    if is_long_table and (packed := pack_table(layout, cast(TensorTable, tensors), layout.dtype)):
        return packed
    arrays: dict[int, Array] = {}
    rows = {}
    for name, given in tensors.items():
        if (tensor := layout.index.get(name)) is None:
            raise Invalid(f"There is no tensor {quoted(name)}; {suggestion(name, layout.names)}")
        if isinstance(given, Rows):
            rows[tensor], arrays[tensor] = _distinct_rows(name, given, layout.shapes[tensor])
        else:
            check_shape(name, given, layout.shapes[tensor])
            arrays[tensor] = given
    order = sorted(arrays)
    selection = layout.everything
    if rows or len(order) < len(layout):
        selection = Selection(layout, np.array(order, np.int64), rows)
    values = buffers.empty(selection.size, layout.dtype)
    # Overflow is reported later, by tensor name.
    with np.errstate(over="ignore", invalid="ignore"):
        for tensor, start in zip(order, selection.starts.tolist(), strict=True):
            array = arrays[tensor]
            values[start : start + array.size].reshape(array.shape)[...] = array
    return Packed(selection, values)


def pack_table(layout: Layout, table: TensorTable, dtype: np.dtype[Any]) -> Packed | None:
    """`pack` into `dtype`, for all tensors at once. None if `pack` would refuse one of them."""
    names, dtypes, shapes, _ = table.columns
    if not all(each.kind in _REAL_KINDS for each in set(dtypes)):
        return None
    selection = layout.everything
    starts, sizes, wanted = selection.starts, selection.sizes, layout.shapes
    if names != layout.names:
        try:
            places = list(map(layout.index.__getitem__, names))
        except KeyError:
            return None
        tensors = np.array(places, np.int64)
        if len(tensors) < len(layout):
            selection = Selection(layout, np.sort(tensors))
            tensors = selection.tensors.searchsorted(tensors)
        starts, sizes = selection.starts[tensors], selection.sizes[tensors]
        wanted = list(map(layout.shapes.__getitem__, places))
    if shapes != wanted and not all(starmap(_fits, set(zip(shapes, wanted, strict=True)))):
        return None
    values = buffers.empty(selection.size, dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        table.copy_into(values, starts, sizes)
    return Packed(selection, values)


def count_values(tensors: Mapping[str, Array | Rows]) -> int:
    if isinstance(tensors, TensorTable):
        return sum(map(math.prod, tensors.columns.shapes))
    return sum((each.values if isinstance(each, Rows) else each).size for each in tensors.values())


def unpack(packed: Packed) -> dict[str, Array | Rows]:
    """Views of the packed values, by name."""
    selection = packed.selection
    named: dict[str, Any] = dict(zip(selection.names, selection.views(packed.values), strict=True))
    for tensor, indices in selection.rows.items():
        name = selection.layout.names[tensor]
        named[name] = Rows(indices, named[name])
    return named


def check_shape(name: str, array: Array, shape: Shape) -> None:
    """Raise unless `array` holds real numbers, in this shape or flat.

    A tensor of one value is accepted with any number of dimensions.
    """
    if array.dtype.kind not in _REAL_KINDS:
        raise Invalid(f"{quoted(name)} holds {array.dtype.name} values; send real numbers.")
    if _fits(array.shape, shape):
        return
    fix = f"Send that shape, or its {math.prod(shape)} values flat in row-major order."
    if array.shape == shape[::-1]:
        fix = f"It looks transposed, as Julia nests matrices by column. {fix}"
    raise Invalid(f"{quoted(name)} has shape {list(array.shape)}, not {list(shape)}. {fix}")


def _fits(given: Shape, shape: Shape) -> bool:
    if given == shape:
        return True
    size = math.prod(shape)
    return math.prod(given) == size and (len(given) <= 1 or size <= 1)


def _distinct_rows(name: str, given: Rows, shape: Shape) -> Rows:
    """Check sparse rows, sort them, and sum any repeats in float64."""
    if given.indices.squeeze().ndim > 1:
        raise Invalid(f"The indices of {quoted(name)} must be one list of row numbers.")
    indices = given.indices.reshape(-1)
    if not shape:
        raise Invalid(f"{quoted(name)} is a scalar and has no rows; send its value.")
    if indices.size and indices.dtype.kind not in "iu":
        raise Invalid(f"The indices of {quoted(name)} must be whole numbers.")
    if indices.size and not 0 <= indices.min() <= indices.max() < shape[0]:
        stray = indices[(indices < 0) | (indices >= shape[0])][0]
        raise Invalid(
            f"{quoted(name)} has no row {stray}: its indices count from 0 to {shape[0] - 1}."
        )
    try:
        check_shape(name, given.values, (len(indices), *shape[1:]))
    except Invalid as error:
        raise Invalid(f"values needs a row for each of {len(indices)} indices: {error}") from None
    indices, values = indices.astype(np.int64), given.values.reshape(len(indices), *shape[1:])
    if (indices[1:] > indices[:-1]).all():
        return Rows(indices, values)
    order = np.argsort(indices, kind="stable")
    distinct, firsts = np.unique(indices[order], return_index=True)
    if len(distinct) == len(indices):
        return Rows(distinct, values[order])
    with np.errstate(all="ignore"):
        return Rows(distinct, np.add.reduceat(values[order].astype(np.float64), firsts))

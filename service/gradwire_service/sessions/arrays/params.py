"""What a caller's parameters must be, however they come."""

from collections.abc import Mapping

import numpy as np

from gradwire.protocol import packing
from gradwire.protocol.errors import Invalid, quoted
from gradwire.protocol.layout import Array, Layout, Packed, Rows
from gradwire.protocol.tensor_table import TensorTable
from gradwire_service.sessions.arrays.vectors import Vector


def whole(layout: Layout, named: Mapping[str, Array | Rows], what: str) -> Packed:
    """Every tensor, dense and finite."""
    is_floats = isinstance(named, TensorTable) and all(
        dtype.kind == "f" for dtype in set(named.columns.dtypes)
    )
    for name, tensor in () if is_floats else named.items():
        if isinstance(tensor, np.ndarray) and tensor.dtype.kind in "iub":
            raise Invalid(
                f"{what} must be floats, and {quoted(name)} is {tensor.dtype.name}. Leave counters "
                "and masks out of the session, or they would be trained."
            )
    packed = packing.pack(layout, named)
    for name in layout.names if not packed.selection.is_everything else ():
        if not isinstance(named.get(name), np.ndarray):
            raise Invalid(f"{what} need every tensor whole, and {quoted(name)} is not there.")
    require_finite(packed, what)
    return packed


def require_finite(packed: Packed, what: str) -> None:
    if name := Vector(packed).first_non_finite():
        raise Invalid(
            f"{what} must be finite, and {quoted(name)} holds NaN, null, infinity or a value too "
            f"large for {packed.values.dtype}."
        )

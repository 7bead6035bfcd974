"""What cannot work for a model whose floats are narrower than its session's.

Such a model holds only the rounding of the session's weights.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gradwire.bounds import sides_for
from gradwire.protocol.errors import Invalid, quoted
from gradwire.protocol.inward_rounding import rounded_inwards
from gradwire.settings import chosen_name
from gradwire.weights import Weights


def check_narrow_floats(weights: Weights, settings: Mapping[str, Any]) -> None:
    """Refuse `lbfgs`, and any bound that a narrow tensor could round past."""
    is_lbfgs, bounds = chosen_name(settings.get("optimizer")) == "lbfgs", settings.get("bounds")
    if not (is_lbfgs or bounds):
        return
    wide = weights.layout.dtype
    for name, array in weights.read().items():
        if array.itemsize >= wide.itemsize:
            continue
        if is_lbfgs:
            raise Invalid(
                f"lbfgs needs the loss at exactly the points that it names, and {quoted(name)} is "
                f"{array.dtype.name}, which would round them. Convert it to {wide.name}."
            )
        sides = sides_for(bounds, name, array.shape)
        for side, inner in zip(sides, rounded_inwards(*sides, array.dtype), strict=True):
            if (is_rounded := inner.astype(float) != side).any():
                place = np.argmax(is_rounded)
                raise Invalid(
                    f"bounds: {quoted(name)} is {array.dtype.name}, which cannot hold "
                    f"{side.flat[place]}, so it could round to a value outside. Write "
                    f"{float(inner.flat[place])}, or convert it to {wide.name}."
                )

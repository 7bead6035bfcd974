"""Where each tensor's share lies in the flat arrays of an optimizer's state."""

from collections import defaultdict

import numpy as np

from gradwire.protocol.layout import Indices, Layout, Shape
from gradwire_service.optim.rule import Rule
from gradwire_service.optim.slot_arrays import pieces_of


def state_layouts(
    layout: Layout, rules: list[Rule], group_of: Indices, has_ema: bool
) -> dict[str, Layout]:
    """The tensors in each of `Optimizer.arrays`, in torch's shapes. Their dtype is the array's own.

    The rules are asked once for each group and shape, however many tensors share those.
    """
    kinds = list(zip(group_of.tolist(), layout.shapes, strict=True))
    slots: dict[str, dict[tuple[int, Shape], Shape]] = defaultdict(dict)
    for kind in (distinct := set(kinds)):
        rule, shape = rules[kind[0]], kind[1]
        for piece in pieces_of(rule.parts()[rule.part_for(shape)][0], shape):
            slots[piece.slot.name][kind] = piece.shape
    scalars = Layout(dict.fromkeys(layout.names, ()), np.int64)
    layouts = {"step": scalars}
    for slot, shapes in sorted(slots.items()):
        if len(shapes) == len(distinct) and all(own == kind[1] for kind, own in shapes.items()):
            layouts[slot] = layout
        else:
            tensors = zip(layout.names, kinds, strict=True)
            named = {name: shapes[kind] for name, kind in tensors if kind in shapes}
            layouts[slot] = Layout(named, layout.dtype)
    if has_ema:
        rows = [(0 if 0 in shape else (*shape, 1)[0],) for shape in layout.shapes]
        marks = Layout(dict(zip(layout.names, rows, strict=True)), np.int64)
        layouts |= {"ema": layout, "ema_age": scalars, "ema_mark": marks}
    return layouts

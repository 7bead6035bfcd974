"""The bytes that an optimizer's rules take, worked out before any memory is taken for them."""

import math
from collections import Counter
from collections.abc import Sequence

from gradwire.protocol.layout import Indices, Layout, Shape
from gradwire_service.optim.matrix_rule import MatrixRule
from gradwire_service.optim.numpy_rule import NumpyRule
from gradwire_service.optim.rule import Rule


def optimizer_bytes(
    layout: Layout, rules: Sequence[Rule], group_of: Indices, ema: float | None
) -> int:
    """About what such an `Optimizer` holds. It counts the most slots that any rule has."""
    slots = max(sum(slot.used for slot in part.slots) for r in rules for part, _ in r.parts())
    values = (1 + slots + (ema is not None)) * layout.size
    for rule, shape, count in _whole_tensors(layout, rules, group_of):
        values += count * _summary_size(rule, shape)
    return values * layout.dtype.itemsize


def recorded_state_bytes(layout: Layout, rules: Sequence[Rule], group_of: Indices) -> int:
    """The most state that one step records: all that `NumpyRule`s keep, with a flag for each."""
    return layout.dtype.itemsize * sum(
        count * (_summary_size(rule, shape) + len(rule.summaries(shape)))
        for rule, shape, count in _whole_tensors(layout, rules, group_of)
        if isinstance(rule, NumpyRule)
    )


def working_bytes(layout: Layout, rules: Sequence[Rule], group_of: Indices) -> int:
    """What a step of `NumpyRule`s holds: its record, and copies for one tensor at a time."""
    copies = [
        rule.working_copies * (math.prod(shape) + _summary_size(rule, shape))
        for rule, shape, _ in _whole_tensors(layout, rules, group_of)
        if isinstance(rule, NumpyRule)
    ]
    if not copies:
        return 0
    record = layout.nbytes + recorded_state_bytes(layout, rules, group_of)
    return record + max(copies) * layout.dtype.itemsize


def _whole_tensors(
    layout: Layout, rules: Sequence[Rule], group_of: Indices
) -> list[tuple[MatrixRule, Shape, int]]:
    """Each matrix rule with each shape that it serves, and the number of such tensors."""
    if all(rule.elementwise for rule in rules):
        return []
    tensors = Counter(zip(group_of.tolist(), layout.shapes, strict=True))
    return [
        (part, shape, count)
        for (group, shape), count in tensors.items()
        if isinstance(part := rules[group].parts()[rules[group].part_for(shape)][0], MatrixRule)
    ]


def _summary_size(rule: MatrixRule, shape: Shape) -> int:
    return sum(map(math.prod, rule.summaries(shape).values()))

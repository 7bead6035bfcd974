"""Where a model is cut into slices, and what cannot be cut at all."""

from collections.abc import Sequence

import numpy as np

from gradwire.protocol.codecs import BLOCK
from gradwire.protocol.errors import Invalid, quoted
from gradwire.protocol.layout import Array, Indices, Layout
from gradwire_service.optim.aggregator import BatchAggregator
from gradwire_service.sessions.arrays.norms import marks_of
from gradwire_service.sessions.machine.setup import Setup


def chosen(shards: int, setups: Sequence[Setup]) -> tuple[int, ...]:
    """Offsets from 0 to the model's size that suit all these setups, as evenly spaced as may be.

    A model that has too few places to cut at gets fewer slices.
    """
    layout = setups[0].layout
    marks = marks_of(layout)[1:-1]
    for setup in setups:
        marks = marks[~_is_in(_kept_whole(setup), layout, marks)]
    aligned = marks[marks % BLOCK == 0]  # At these, no block of a codec is shared by two slices.
    marks = aligned if len(aligned) >= max(len(marks) / 4, 4 * shards) else marks
    cuts = [0]
    for left in range(shards, 1, -1):
        if len(marks := marks[marks > cuts[-1]]):
            # Leave a place for each later cut, if there are enough.
            choices = marks[: max(1, len(marks) - left + 2)]
            target = cuts[-1] + (layout.size - cuts[-1]) / left
            cuts.append(int(choices[abs(choices - target).argmin()]))
    return (*cuts, layout.size)


def check(setup: Setup, cuts: Sequence[int]) -> None:
    """Refuse settings that slices cannot serve, or that these slices cannot."""
    if user := _needs_whole_model(setup):
        raise Invalid(
            f"shards cannot be used with {user}, which needs the whole model in one place. "
            "Leave one of them out."
        )
    layout, offsets = setup.layout, np.array(cuts[1:-1], np.int64)
    for offset in offsets[_is_in(_kept_whole(setup), layout, offsets)][:1]:
        tensor = int(layout.offsets.searchsorted(offset, "right") - 1)
        raise Invalid(
            f"{setup.rules[setup.group_of[tensor]].name} needs {quoted(layout.names[tensor])} "
            "whole, and this session's shards have cut it. Make this change in a fork, which is "
            "cut anew."
        )


def _needs_whole_model(setup: Setup) -> str | None:
    for rule in setup.used_rules:
        if rule.needs_whole_model:
            return str(rule.name)
    if isinstance(setup.aggregator, BatchAggregator) and not setup.aggregator.is_columnwise:
        return f"reduce: {setup.aggregator.name}"
    if setup.search and setup.search.reads_gradient:
        return f"the {setup.search.name} schedule"
    return "stop" if setup.goal else None


def _kept_whole(setup: Setup) -> Array:
    """Marks the tensors that a rule or a codec must have whole."""
    if not setup.wiring.is_divisible:
        return np.ones(len(setup.layout), bool)
    by_group = [not rule.elementwise or len(rule.parts()) > 1 for rule in setup.rules]
    marked: Array = np.array(by_group)[setup.group_of]
    return marked


def _is_in(marked: Array, layout: Layout, offsets: Indices) -> Array:
    """Whether a cut at each offset would go through one of the marked tensors."""
    tensors = layout.offsets.searchsorted(offsets, "right") - 1
    is_inside: Array = marked[tensors] & (offsets > layout.offsets[tensors])
    return is_inside

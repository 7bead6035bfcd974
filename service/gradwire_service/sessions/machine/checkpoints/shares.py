"""Which values of a checkpoint's entries belong to one slice.

A file knows nothing of slices, so it can be read into any number of them.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gradwire.protocol import packing
from gradwire.protocol.layout import Array, Layout, Shape
from gradwire_service.sessions.machine.shards.setups import SliceSetup


class Share(NamedTuple):
    """What one piece has of an entry."""

    name: str
    """The entry's tensor."""
    first: int
    """The place of the share's first value in the entry."""
    piece: str
    shape: Shape


def layouts_of(setup: SliceSetup, slot: str | None) -> tuple[Layout, Layout | None]:
    """The slice's and the whole session's, for a slot of the state or else for the parameters."""
    if slot is None:
        return setup.layout, setup.whole.layout
    return setup.state_layouts.get(slot) or Layout(
        {}, setup.layout.dtype
    ), setup.whole.state_layouts.get(slot)


def shares_of(setup: SliceSetup, slot: str | None) -> Iterator[Share]:
    layout, (own, whole) = setup.layout, layouts_of(setup, slot)
    for name, shape in zip(own.names, own.shapes, strict=True):
        piece = layout.pieces[place := layout.index[name]]
        is_elsewhere = not layout.sizes[place] and layout.whole.sizes[piece.tensor]
        if whole and not is_elsewhere:
            first = piece.first_row if slot == "ema_mark" else piece.first if shape else 0
            yield Share(layout.name_of(place), first, name, shape)


def narrowed(setup: SliceSetup, slot: str | None, entries: Mapping[str, Array]) -> dict[str, Array]:
    """Views of these entries by the names of the slice's pieces. Unknown ones stay as they are."""
    own, whole = layouts_of(setup, slot)
    found = {}
    for name, given in entries.items():
        if whole is None or name not in whole.index:
            found[name] = given
            continue
        packing.check_shape(name, given, whole.shapes[whole.index[name]])
        if name in own.index and not own.sizes[own.index[name]]:
            found[name] = given.reshape(-1)[:0]
    for name, first, piece, shape in shares_of(setup, slot):
        if name in entries:
            found[piece] = (
                entries[name].reshape(-1)[first : first + math.prod(shape)].reshape(shape)
            )
    return found

"""The keys of a sharded session's slices. To a store, each slice is one more session."""

from functools import lru_cache
from itertools import count
from typing import NamedTuple, Self

from .journal import SLICES, SessionKey
from .redis import keys

_LEEWAY = 1 / 32  # Of the distance between two slices' slots. A closer aim takes more tries.


class SliceName(NamedTuple):
    """What a slice's key says. The epoch tells it from those of a deleted session of that id."""

    session: SessionKey
    epoch: str
    shard: int

    @classmethod
    def of(cls, key: SessionKey) -> Self:
        owner, id, epoch, shard, _ = key.id.split("/")
        return cls(SessionKey(owner, id), epoch, int(shard))


def slice_prefix(session: SessionKey) -> str:
    return f"{session.owner}/{session.id}/"


@lru_cache(maxsize=4096)
def slice_key(name: SliceName, shards: int) -> SessionKey:
    """Its Cluster slot is aimed, since chance could put most of a model on one node.

    A session's slices are evenly spaced round the ring of slots. So nodes that have equal ranges
    of it get equal numbers of them. This is part of the stored format.
    """
    spacing = keys.SLOTS / shards
    turn, phase = divmod(keys.slot(keys.session(name.session)) / spacing, 1)
    # Stay clear of the multiples of `spacing`, where one node's range may end.
    target = spacing * ((turn + name.shard) % shards + 2 * _LEEWAY + phase * (1 - 4 * _LEEWAY))
    stem = f"{slice_prefix(name.session)}{name.epoch}/{name.shard}/"
    tries = (SessionKey(SLICES, f"{stem}{salt}") for salt in count())
    return next(k for k in tries if abs(keys.slot(keys.session(k)) - target) < _LEEWAY * spacing)

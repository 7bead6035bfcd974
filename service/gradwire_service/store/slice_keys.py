"""The keys of a sharded session's slices. To a store, each slice is one more session."""

from binascii import crc_hqx
from functools import cache, lru_cache
from typing import NamedTuple, Self

import numpy as np

from gradwire.protocol.layout import Indices

from .journal import SLICES, SessionKey
from .redis import keys
from .stored import key_text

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


def name_of(key: SessionKey) -> str:
    """The name that a session or a slice counts for."""
    return key.id.partition("/")[0] if key.owner == SLICES else key.owner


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
    # A CRC is linear, so those of all numbers with so many digits follow from one table.
    tag = key_text(SessionKey(SLICES, stem)).encode()
    digits = 0
    while True:
        digits += 1
        first, crcs = _crcs_of_numbers(digits)
        slots = (crc_hqx(tag + bytes(digits), 0) ^ crcs) % keys.SLOTS
        if (is_near := abs(slots - target) < _LEEWAY * spacing).any():
            return SessionKey(SLICES, f"{stem}{first + is_near.argmax()}")


@cache
def _crcs_of_numbers(digits: int) -> tuple[int, Indices]:
    numbers = range(10 ** (digits - 1) * (digits > 1), 10**digits)
    return numbers.start, np.array([crc_hqx(b"%d" % number, 0) for number in numbers])

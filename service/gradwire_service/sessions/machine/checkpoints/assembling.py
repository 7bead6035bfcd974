"""From a sharded session to its file, with one slice in memory at a time."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

from gradwire.protocol.buffers import as_bytes
from gradwire.protocol.layout import Layout
from gradwire.protocol.safetensors import Block
from gradwire_service.sessions.arrays import slicing
from gradwire_service.sessions.arrays.vectors import Vector
from gradwire_service.sessions.machine.checkpoints import shares, writing
from gradwire_service.sessions.machine.shards.setups import SliceSetup
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.records.full_history import History


class _Folder(NamedTuple):
    layout: Layout
    dtype: np.dtype[Any]
    offset: int


class Assembly:
    """Each of the file's flat arrays gets a stretch of some storage, which the slices fill in."""

    def __init__(self, write_at: Callable[[int, memoryview], None]) -> None:
        self._write_at, self._end = write_at, 0
        self._folders: dict[str, _Folder] = {}
        self._windows: list[list[Vector]] = []

    def add(self, state: State) -> None:
        """The next slice."""
        setup = cast(SliceSetup, state.setup)
        self._windows.append([] if setup.privacy else state.tensors.window)
        for prefix, slot, array in writing.flat_arrays(state):
            own, whole = shares.layouts_of(setup, slot)
            if whole and prefix not in self._folders:
                self._folders[prefix] = _Folder(whole, array.dtype, self._end)
                self._end += -(-whole.size * array.itemsize // 8) * 8
            for name, first, piece, shape in shares.shares_of(setup, slot):
                whole, _, offset = self._folders[prefix]
                offset += array.itemsize * (int(whole.offsets[whole.index[name]]) + first)
                values = array[own.offsets[own.index[piece]] :][: math.prod(shape)]
                self._write_at(offset, as_bytes(values))

    def file(
        self, state: State, history: History | None, stored: memoryview, with_identity: bool = False
    ) -> list[memoryview]:
        """`state` is the session's own, and `stored` is all that has been written."""
        blocks = []
        for prefix, (layout, dtype, offset) in self._folders.items():
            values = np.frombuffer(stored[offset:][: layout.size * dtype.itemsize], dtype)
            blocks.append(Block(prefix, layout.names, layout.shapes, values))
        window = [slicing.joined(pieces) for pieces in zip(*self._windows, strict=True)]
        return writing.file_of(state, history, blocks, window, with_identity)

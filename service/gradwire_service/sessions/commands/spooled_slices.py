"""All the arrays of a sharded session's slices, on disk, so that one at a time is in memory."""

from typing import cast

import numpy as np

from gradwire.protocol import buffers
from gradwire_service.sessions.machine.shards.asking import SlicedTensors
from gradwire_service.sessions.machine.shards.setups import SliceSetup
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.machine.tensors import Tensors
from gradwire_service.sessions.replica.session import HotSession
from gradwire_service.sessions.replica.spool import Spool


async def spooled(session: HotSession, state: State) -> SlicedTensors:
    """Copy the slices' arrays, with any open round's. The caller holds the session's lock."""
    spool, size = Spool(), 0
    spans: dict[int, dict[str, slice]] = {}

    def write(own: State) -> None:
        nonlocal size
        spans[cast(SliceSetup, own.setup).shard] = by_name = {}
        for name, array in own.tensors.stored_arrays().items():
            spool.write_at(size, data := buffers.as_bytes(array))
            by_name[name] = slice(size, size + len(data))
            size += len(data)

    def read(setup: SliceSetup) -> Tensors:
        tensors = Tensors(setup)
        places, arrays = tensors.places(), {}
        for name, span in spans[setup.shard].items():
            nbytes = span.stop - span.start
            arrays[name] = places[name].view(np.uint8) if name in places else buffers.empty(nbytes)
            arrays[name][...] = np.frombuffer(stored[span], np.uint8)
            spool.release_memory()
        tensors.load(setup, arrays)
        return tensors

    await session.replica.shards.coordinator(session).visit(state, write)
    stored = spool.view()
    return SlicedTensors(state.setup, read)

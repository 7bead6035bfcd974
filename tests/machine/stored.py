"""States and events as the bytes that a store would hold, and back."""

import numpy as np

from gradwire_service.sessions.machine.apply import apply, image_in
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.machine.tensors import Tensors
from gradwire_service.sessions.records import formats
from gradwire_service.sessions.records.base import Section


def as_bytes(arrays):
    return {name: array.tobytes() for name, array in arrays.items()}


def stored_form(event):
    """Its header and its arrays."""
    stored = as_bytes({**(event.vector.stored_arrays() if event.vector else {}), **event.arrays})
    event.list_sections([Section(name, len(data), "", 0) for name, data in stored.items()])
    return formats.write(event), stored


def after(state, header, commit, stored, point):
    event = formats.read(header, formats.EVENTS)
    event.commit = commit
    if image := image_in(event):
        event.prepared = State.of(image) if stored is None else loaded(image, stored)
    elif stored:
        event.attach(_as_arrays(stored), state.setup.layout)
    transition = apply(state, event)
    assert transition.point == point
    if transition.work:
        transition.work()
    return transition.state


def loaded(image, stored):
    state, arrays = State.of(image), _as_arrays(stored)
    tensors = Tensors(state.setup)
    for name, place in tensors.places().items():
        place[...] = arrays[name].view(place.dtype)
    tensors.load(state.setup, arrays)
    return state._replace(loaded=tensors)


def _as_arrays(stored):
    return {name: np.frombuffer(bytearray(data), np.uint8) for name, data in stored.items()}

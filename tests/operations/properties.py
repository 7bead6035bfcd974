"""What the decoders must do with any bytes: give a right result, or refuse with a problem.

test_decoders.py checks these with Hypothesis, and fuzz.py with atheris.
"""

import json
from contextlib import suppress

import msgspec
import numpy as np
import safetensors as library

from gradwire.protocol import packing, safetensors
from gradwire.protocol.errors import Refused
from gradwire.protocol.layout import Layout, Rows
from gradwire_service.api import json_text, replies
from gradwire_service.api.encodings import json as json_tensors
from gradwire_service.sessions import Limits
from gradwire_service.sessions.machine import checkpoints, curves, lifecycle, views
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.replica.pages import paged

LAYOUT = Layout({"w": (3, 2), "b": (2,), "s": ()}, "float32")
LIMITS = Limits(max_in_flight_bytes=1 << 24, max_cache_bytes=1 << 24)


def or_refusal(decode, *arguments):
    """The result, or None after a refusal, which must be fit to send."""
    try:
        return decode(*arguments)
    except Refused as refusal:
        assert replies.problem(refusal).length < 4096
        return None


def check_json(data):
    if (document := or_refusal(json_text.read_object, data)) is None:
        return
    assert json.dumps(document) == json.dumps(json.loads(data) if data.strip() else {})
    if (named := or_refusal(json_tensors.read_named, document, "grads")) is None:
        return
    for name, tensor in named.items():
        given = document[name]["values"] if isinstance(tensor, Rows) else document[name]
        values = tensor.values if isinstance(tensor, Rows) else tensor
        if np.isfinite(values).all():
            np.testing.assert_array_equal(values, np.array(given, np.float64), strict=True)
    or_refusal(packing.pack, LAYOUT, named)


def check_safetensors(data):
    if (loaded := or_refusal(safetensors.load, data)) is None:
        return
    ours = {name: (list(array.shape), array.tobytes()) for name, array in loaded[0].items()}
    # The library is stricter about JSON that means nothing here, such as NaN in an unknown field.
    with suppress(library.SafetensorError):
        assert ours == {name: (t["shape"], t["data"]) for name, t in library.deserialize(data)}
    if (named := or_refusal(safetensors.with_rows, loaded[0])) is not None:
        or_refusal(packing.pack, LAYOUT, named)


def check_checkpoint(data):
    """An imported session can be shown, stored and exported, and its export imports the same."""
    if (imported := or_refusal(_import, data)) is None:
        return
    state, history = imported
    msgspec.json.encode([views.describe(state, 0), curves.read(history, 0, 2**53, 2)])
    msgspec.json.encode(views.summary(state))
    State.of(state.image())
    paged(history)
    again, history_again = _import(b"".join(checkpoints.write(state, history)))
    assert again.setup.stored_settings == state.setup.stored_settings
    assert _bytes_of(again) == _bytes_of(state)
    assert history_again.to_bytes() == history.to_bytes()


def _import(data):
    state, history = lifecycle.imported(checkpoints.Checkpoint(memoryview(data), LIMITS))
    return lifecycle.as_new_session(state, "0" * 16, 0), history


def _bytes_of(state):
    return {name: array.tobytes() for name, array in state.tensors.stored_arrays().items()}

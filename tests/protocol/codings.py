"""Short ways to code whole bodies in tests."""

from typing import NamedTuple

import numpy as np

from gradwire.protocol.codecs import codec_of
from gradwire.protocol.coding import Coding
from gradwire.protocol.layout import Layout


class Sent(NamedTuple):
    coded: np.ndarray
    rounded: np.ndarray
    error: np.ndarray


def coding_of(codec, shapes, dtype="float32", exact=None):
    """`exact` names tensors."""
    mask = None if exact is None else np.array([name in exact for name in shapes])
    return Coding(codec_of(codec), Layout(shapes, dtype).everything, mask)


def send(coding, values, error=None):
    """Every output starts as rubbish, so that one which is not written shows."""
    values = np.ravel(values).astype(coding.selection.layout.dtype)
    sent = Sent(np.full(coding.nbytes, 99, np.uint8), *np.full((2, len(values)), 99, values.dtype))
    coding.encode_with_feedback(
        values, sent.coded, error=error, new_error=sent.error, rounded=sent.rounded
    )
    return sent


def send_tensor(codec, tensor, dtype="float32"):
    return send(coding_of(codec, {"w": np.shape(tensor)}, dtype), tensor)


def receive(coding, coded):
    values = np.full(coding.selection.size, 99, coding.selection.layout.dtype)
    coding.decode(np.frombuffer(bytes(coded), np.uint8), values)
    return values

"""The lossy forms, written from docs/protocol.md and without the package's own coders."""

import numpy as np

_INT8_BLOCK = np.dtype([("scale", "<f4"), ("levels", "i1", 256)])


def encode_wire(values, wire):
    values = values.astype(np.float32)
    if wire == "bfloat16":
        words = values.view(np.uint32)
        return ((words + 0x7FFF + (words >> 16 & 1)) >> 16).astype("<u2").tobytes()
    grid = np.pad(values, (0, -len(values) % 256)).reshape(-1, 256)
    blocks = np.zeros(len(grid), _INT8_BLOCK)
    blocks["scale"] = np.maximum(abs(grid).max(axis=1), 1e-30) / 127
    blocks["levels"] = np.rint(grid / blocks["scale"][:, None])
    return blocks.tobytes()


def decode_wire(data, wire):
    if wire == "bfloat16":
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    blocks = np.frombuffer(data, _INT8_BLOCK)
    return (blocks["levels"] * blocks["scale"][:, None]).reshape(-1)

"""The lossy forms, written from docs/compression.md and without the package's own coders.

A `wire` here is a label, such as `low_rank;rank=2`.
"""

import io
import math

import numpy as np

_INT8_BLOCK = np.dtype([("scale", "<f4"), ("levels", "i1", 256)])
_INT4_BLOCK = np.dtype([("scale", "<u2"), ("pairs", "u1", 32)])
_BLOCKS = {"bfloat16": (1, 2), "int8": (256, 260), "int4": (64, 34)}  # Values and bytes of each.


def encode_wire(values, wire):
    """A flat vector in one of the three codecs that take no notice of tensors."""
    values = values.astype(np.float32)
    if wire == "bfloat16":
        return _to_bfloat16(values).tobytes()
    width = _BLOCKS[wire][0]
    grid = np.pad(values, (0, -len(values) % width)).reshape(-1, width)
    peaks = abs(grid).max(axis=1)
    if wire == "int8":
        blocks = np.zeros(len(grid), _INT8_BLOCK)
        blocks["scale"] = np.maximum(peaks, 1e-30) / 127
        blocks["levels"] = np.rint(grid / blocks["scale"][:, None])
    else:
        blocks = np.zeros(len(grid), _INT4_BLOCK)
        blocks["scale"] = _to_bfloat16(np.maximum(peaks / 7, 2.0**-126))
        levels = np.rint(grid / _from_bfloat16(blocks["scale"])[:, None]).astype(int) % 16
        blocks["pairs"] = levels[:, :32] + 16 * levels[:, 32:]
    return blocks.tobytes()


def decode_wire(data, wire):
    """The inverse of `encode_wire`, with the padding left on."""
    if wire == "bfloat16":
        return _from_bfloat16(np.frombuffer(data, "<u2"))
    if wire == "int8":
        blocks = np.frombuffer(data, _INT8_BLOCK)
        return (blocks["levels"] * blocks["scale"][:, None]).reshape(-1)
    blocks = np.frombuffer(data, _INT4_BLOCK)
    nibbles = np.hstack([blocks["pairs"] % 16, blocks["pairs"] // 16]).astype(np.float32)
    levels = np.where(nibbles < 8, nibbles, nibbles - 16)
    return (levels * _from_bfloat16(blocks["scale"])[:, None]).reshape(-1)


def encode_body(tensors, wire, dtype, exact=()):
    """Named tensors in any codec, or in none. `exact` names those that must be plain."""
    shapes = {name: np.shape(tensor) for name, tensor in tensors.items()}
    values = np.concatenate([np.ravel(tensor) for tensor in tensors.values()]).astype(dtype)
    return b"".join(
        values[span].tobytes() if form is None else form.encode(values[span])
        for span, form in _pieces(shapes, wire, dtype, exact)
    )


def decode_body(data, shapes, wire, dtype, exact=()):
    """The inverse of `encode_body`."""
    sizes = [math.prod(shape) for shape in shapes.values()]
    values, body = np.empty(sum(sizes), dtype), io.BytesIO(data)
    for span, form in _pieces(shapes, wire, dtype, exact):
        if form is None:
            values[span] = np.frombuffer(body.read(values[span].nbytes), dtype)
        else:
            with np.errstate(all="ignore"):
                values[span] = form.decode(body.read(form.nbytes))
    assert not body.read()
    parts = np.split(values, np.cumsum(sizes)[:-1])
    return {name: part.reshape(shapes[name]) for name, part in zip(shapes, parts, strict=True)}


def _pieces(shapes, wire, dtype, exact):
    """Each range of the body's values with its form, which is None if it is plain."""
    sizes = [math.prod(shape) for shape in shapes.values()]
    if wire is None:
        yield slice(None), None
    elif wire in _BLOCKS:
        is_exact = np.repeat([name in exact for name in shapes], sizes)
        for start in range(0, sum(sizes), 256):
            run = is_exact[start : start + 256]
            yield slice(start, start + 256), None if run.any() else _Run(wire, len(run))
    else:
        codec, _, option = wire.partition(";")
        kind, number = {"low_rank": _LowRank, "top_k": _TopK}[codec], float(option.split("=")[1])
        for name, size, stop in zip(shapes, sizes, np.cumsum(sizes), strict=True):
            form = kind(shapes[name], number)
            is_plain = name in exact or size * np.dtype(dtype).itemsize <= form.nbytes
            yield slice(stop - size, stop), None if is_plain else form


class _Run:
    def __init__(self, wire, size):
        width, nbytes = _BLOCKS[wire]
        self.wire, self.size, self.nbytes = wire, size, math.ceil(size / width) * nbytes

    def encode(self, values):
        return encode_wire(values, self.wire)

    def decode(self, data):
        return decode_wire(data, self.wire)[: self.size]


class _LowRank:
    def __init__(self, shape, rank):
        self.nbytes = math.inf
        if len(shape) >= 2:
            self.m, self.n = shape[0], math.prod(shape[1:])
            self.r = min(int(rank), self.m, self.n)
            self.nbytes = (self.m + self.n) * (self.r + 2)

    def encode(self, values):
        left, strengths, right = np.linalg.svd(values.reshape(self.m, self.n), full_matrices=False)
        lines = (np.vstack([left, right.T]) * np.sqrt(strengths))[:, : self.r]
        scales = _to_bfloat16(np.maximum(abs(lines).max(axis=1), 1e-15) / 126)
        levels = np.rint(lines / _from_bfloat16(scales)[:, None]).astype("i1")
        return scales.tobytes() + levels.tobytes()

    def decode(self, data):
        m, lines = self.m, self.m + self.n
        scales = _from_bfloat16(np.frombuffer(data, "<u2", lines))
        levels = np.frombuffer(data, "i1", offset=2 * lines).reshape(lines, self.r).astype(int)
        sums = (levels[:m] @ levels[m:].T).astype(np.float32)
        return (sums * scales[:m, None] * scales[m:]).ravel()


class _TopK:
    def __init__(self, shape, fraction):
        self.size = math.prod(shape)
        self.k = max(math.floor(fraction * self.size), 1)
        self.index = np.dtype("<u2" if self.size <= 65536 else "<u4")
        self.nbytes = self.k * (self.index.itemsize + 2)

    def encode(self, values):
        values = values.astype(np.float32)
        indices = np.sort(np.argsort(-abs(values), kind="stable")[: self.k])
        return indices.astype(self.index).tobytes() + values[indices].view("<u2")[1::2].tobytes()

    def decode(self, data):
        indices = np.frombuffer(data, self.index, self.k).tolist()
        kept = _from_bfloat16(np.frombuffer(data[-2 * self.k :], "<u2"))
        values = np.zeros(self.size, np.float32)
        if indices == sorted(set(indices)) and indices[-1] < self.size and np.isfinite(kept).all():
            values[indices] = kept
        elif any(data):
            values[:] = np.nan
        return values


def _to_bfloat16(values):
    words = values.astype(np.float32).view(np.uint32)
    return ((words + 0x7FFF + (words >> 16 & 1)) >> 16).astype("<u2")


def _from_bfloat16(halves):
    return (halves.astype(np.uint32) << 16).view(np.float32)

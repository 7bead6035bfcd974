"""The lossy forms of a packed gradient or delta in a raw body."""

from abc import ABC, abstractmethod
from typing import Literal

import numpy as np

from gradwire.protocol.dtypes import dtype_named
from gradwire.protocol.layout import Array

WireName = Literal["bfloat16", "int8"]
BLOCK = 256


class Wire(ABC):
    """Any range that starts at a multiple of BLOCK can be coded without the rest."""

    name: WireName

    @abstractmethod
    def nbytes(self, size: int) -> int:
        """The bytes that `size` values take."""

    @abstractmethod
    def encode(self, values: Array, coded: Array) -> None: ...

    @abstractmethod
    def decode(self, coded: Array, values: Array) -> None: ...

    def round(self, exact: Array, coded: Array, rounded: Array) -> None:
        """Code `exact`, put what the receiver will read in `rounded`, and leave the error."""
        with np.errstate(all="ignore"):  # What is not finite stays so, and is refused later.
            self.encode(exact, coded)
            self.decode(coded, rounded)
            exact -= rounded


class BFloat16(Wire):
    name = "bfloat16"

    def nbytes(self, size: int) -> int:
        return 2 * size

    def encode(self, values: Array, coded: Array) -> None:
        np.copyto(coded.view(dtype_named("bfloat16")), values, casting="unsafe")

    def decode(self, coded: Array, values: Array) -> None:
        if values.dtype == np.float32:  # Twice as quick as a cast.
            bits = values.view(np.uint32)
            bits[...] = coded.view(np.uint16)
            bits <<= 16
        else:
            np.copyto(values, coded.view(dtype_named("bfloat16")), casting="unsafe")


class Int8(Wire):
    """Blocks of a float32 scale and BLOCK signed bytes. The last block is padded with zeros."""

    name = "int8"
    _block = np.dtype([("scale", "<f4", (1,)), ("levels", "i1", (BLOCK,))])
    _smallest_scale = np.finfo(np.float32).smallest_normal

    def nbytes(self, size: int) -> int:
        return -(-size // BLOCK) * self._block.itemsize

    def encode(self, values: Array, coded: Array) -> None:
        blocks, padding = coded.view(self._block), -len(values) % BLOCK
        grid = values.astype(np.float32, copy=False)
        grid = (np.append(grid, np.zeros(padding, np.float32)) if padding else grid).reshape(
            -1, BLOCK
        )
        # As integers, magnitudes keep their order, NaN is the largest, and the maximum is quicker.
        scratch = np.abs(grid)
        peaks = scratch.view(np.int32).max(axis=1, keepdims=True).view(np.float32)
        blocks["scale"] = scales = np.maximum(peaks / 127, self._smallest_scale)
        blocks["levels"] = np.rint(np.multiply(grid, 1 / scales, out=scratch), out=scratch)

    def decode(self, coded: Array, values: Array) -> None:
        blocks = coded.view(self._block)
        in_place = values.dtype == np.float32 and not len(values) % BLOCK
        grid = values.reshape(-1, BLOCK) if in_place else np.empty((len(blocks), BLOCK), np.float32)
        grid[...] = blocks["levels"]
        with np.errstate(all="ignore"):
            grid *= blocks["scale"]
        if not in_place:
            values[:] = grid.reshape(-1)[: len(values)]


WIRES: dict[str, Wire] = {wire.name: wire for wire in (BFloat16(), Int8())}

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
        np.copyto(values, coded.view(dtype_named("bfloat16")), casting="unsafe")


class Int8(Wire):
    """Blocks of a float32 scale and BLOCK signed bytes. The last block is padded with zeros."""

    name = "int8"
    _block = np.dtype([("scale", "<f4", (1,)), ("levels", "i1", (BLOCK,))])
    _smallest_scale = np.finfo(np.float32).smallest_normal

    def nbytes(self, size: int) -> int:
        return -(-size // BLOCK) * self._block.itemsize

    def encode(self, values: Array, coded: Array) -> None:
        blocks = coded.view(self._block)
        grid = np.zeros((len(blocks), BLOCK), np.float32)
        grid.reshape(-1)[: len(values)] = values
        # As integers, magnitudes keep their order, NaN is the largest, and the maximum is quicker.
        peaks = (grid.view(np.int32) & 0x7FFFFFFF).max(axis=1, keepdims=True).view(np.float32)
        blocks["scale"] = np.maximum(peaks / 127, self._smallest_scale)
        grid *= 1 / blocks["scale"]
        blocks["levels"] = np.rint(grid, out=grid)

    def decode(self, coded: Array, values: Array) -> None:
        blocks = coded.view(self._block)
        grid = blocks["levels"].astype(np.float32)
        with np.errstate(all="ignore"):
            grid *= blocks["scale"]
        values[:] = grid.reshape(-1)[: len(values)]


WIRES: dict[str, Wire] = {wire.name: wire for wire in (BFloat16(), Int8())}

"""Two bytes a value: the upper half of a float32, rounded to nearest even."""

import numpy as np

from gradwire.protocol.codecs._base import BlockCodec
from gradwire.protocol.dtypes import dtype_named
from gradwire.protocol.layout import Array


class BFloat16(BlockCodec):
    name = "bfloat16"

    def nbytes(self, size: int) -> int:
        return 2 * size

    def encode_chunk(self, values: Array, coded: Array) -> None:
        np.copyto(coded.view(dtype_named("bfloat16")), values, casting="unsafe")

    def decode_chunk(self, coded: Array, values: Array) -> None:
        if values.dtype == np.float32:  # Shifting the bits is twice as fast as a cast.
            bits = values.view(np.uint32)
            bits[...] = coded.view(np.uint16)
            bits <<= 16
        else:
            with np.errstate(invalid="ignore"):  # The bytes may be a signalling NaN.
                np.copyto(values, coded.view(dtype_named("bfloat16")), casting="unsafe")


CODEC = BFloat16()

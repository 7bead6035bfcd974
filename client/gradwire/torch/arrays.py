"""Between torch's tensors and NumPy's arrays."""

from collections.abc import Sequence
from itertools import accumulate

import ml_dtypes
import torch
from torch import Tensor

from gradwire.protocol.layout import Array

_ALIGNMENT = 64


def to_array(tensor: Tensor) -> Array:
    """The same memory if the tensor is on the CPU, and a copy otherwise."""
    if tensor.dtype == torch.bfloat16:  # NumPy has no such type of its own.
        array: Array = tensor.detach().view(torch.int16).numpy(force=True).view(ml_dtypes.bfloat16)
        return array
    return tensor.numpy(force=True)


def offsets_for(tensors: Sequence[Tensor]) -> list[int]:
    """Each tensor's aligned offset in one shared buffer of bytes, and then that buffer's length."""
    return [0, *accumulate(tensor.nbytes + -tensor.nbytes % _ALIGNMENT for tensor in tensors)]


def slot_like(tensor: Tensor, buffer: Tensor, offset: int) -> Tensor:
    """Part of a buffer of bytes, as a row-major tensor of this one's type and shape."""
    return buffer[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape)

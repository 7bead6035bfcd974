"""A codec bound to the tensors of one body: which bytes stand for which values."""

from typing import Protocol

from gradwire.protocol.codecs import BlockCodec, Codec, TensorCodec
from gradwire.protocol.codecs._blocks import Blocks, MixedBlocks
from gradwire.protocol.codecs._slice_blocks import SliceBlocks, in_blocks
from gradwire.protocol.codecs._tensors import tensor_form
from gradwire.protocol.layout import Array, Selection
from gradwire.protocol.slices import Slice


class _Form(Protocol):
    """How a body is laid out. The methods are those of `Coding`."""

    def offset(self, position: int) -> int: ...
    def decode(self, coded: Array, values: Array, start: int, /) -> None: ...
    def encode_with_feedback(
        self,
        values: Array,
        coded: Array,
        start: int,
        error: Array | None,
        new_error: Array,
        rounded: Array,
        /,
    ) -> None: ...


class Coding:
    """Turns the packed values of a selection into the bytes of a lossy body, and back.

    It keeps no state between calls, so threads may share it. Its methods work on a span: the values
    from packed position `start` on, and just the bytes that stand for them. A span starts and ends
    at a multiple of BLOCK or at `selection.size`. Unless `is_divisible`, only the whole is one.

    Attributes:
        exact: None, or a mask over the layout's tensors of those that travel without loss.
        nbytes: The length of the whole body.
        seams: For a slice, how many values of other slices its first block has, and its last.
    """

    def __init__(self, codec: Codec, selection: Selection, exact: Array | None = None) -> None:
        self.codec = codec
        self.selection = selection
        self.exact = exact
        self._form = _form_of(codec, selection, exact)
        self.nbytes = self._form.offset(selection.size)
        self.seams = self._form.seams if isinstance(self._form, SliceBlocks) else (0, 0)
        self.is_divisible = codec.is_divisible and self.seams == (0, 0)

    def offset(self, position: int) -> int:
        """Where in the body the bytes of a span that starts at this packed position begin."""
        return self._form.offset(position)

    def decode(self, coded: Array, values: Array, start: int = 0) -> None:
        """Fill `values` from `coded`, which may be any bytes of the right length."""
        self._form.decode(coded, values, start)

    def encode_with_feedback(
        self,
        values: Array,
        coded: Array,
        start: int = 0,
        *,
        error: Array | None,
        new_error: Array,
        rounded: Array,
        neighbours: Array | None = None,
    ) -> None:
        """Encode `values + error`, so that what one step rounds away is sent by a later one.

        Args:
            error: The `new_error` of the previous call. None counts as 0.
            new_error: Receives what was rounded away: `values + error - rounded`.
            rounded: Receives what the other side will decode. It may be `values` itself.
            neighbours: The other slices' values in any `seams`, with their error added.
        """
        if neighbours is not None and isinstance(self._form, SliceBlocks):
            self._form.encode_between(neighbours, values, coded, error, new_error, rounded)
        else:
            self._form.encode_with_feedback(values, coded, start, error, new_error, rounded)


def carried_span(codec: Codec | None, start: int, stop: int, size: int) -> tuple[int, int]:
    """The packed values that a slice's body stands for, if its own are from `start` to `stop`."""
    return in_blocks(start, stop, size) if isinstance(codec, BlockCodec) else (start, stop)


def _form_of(codec: Codec, selection: Selection, exact: Array | None) -> _Form:
    if isinstance(codec, TensorCodec):
        return tensor_form(codec, selection, exact)
    assert isinstance(codec, BlockCodec)
    if isinstance(selection.layout, Slice):
        return SliceBlocks(codec, selection.layout, selection, exact)
    return Blocks(codec) if exact is None else MixedBlocks(codec, selection, exact)

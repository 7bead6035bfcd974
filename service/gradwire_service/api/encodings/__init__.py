"""The encodings of tensors in a body. Each file reads and writes one of them."""

from collections.abc import Collection, Mapping
from typing import Any, Protocol

from gradwire.protocol import media
from gradwire.protocol.layout import Packed, Selection
from gradwire_service.api.call import Call
from gradwire_service.api.encodings import json, raw, safetensors
from gradwire_service.api.replies import Reply
from gradwire_service.sessions import Setup, Vector


class Encoding(Protocol):
    async def read_params(self, call: Call, setup: Setup) -> Packed: ...

    def make_room(self, call: Call, setup: Setup, selection: Selection, or_params: bool) -> None:
        """Reserve what it takes to write this selection, or perhaps all the parameters instead.

        It comes before a step, since a refusal must change nothing.
        """

    def hold_reply(self, call: Call, vector: Vector, refusable: bool) -> None:
        """From here on, count this reply's memory in place of the request's."""

    async def write(
        self, kind: str, vector: Vector, fields: Mapping[str, Any], flat: Collection[str] = ()
    ) -> Reply:
        """`kind` is "deltas" or "params", and `flat` names the tensors that came as flat lists."""


ENCODINGS: dict[str, Encoding] = {media.JSON: json, media.RAW: raw, media.SAFETENSORS: safetensors}

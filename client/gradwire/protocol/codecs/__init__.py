"""The lossy encodings of a raw body, which a session chooses with its `wire` setting.

To add one, put a file in this folder that subclasses `BlockCodec` or `TensorCodec` and sets `CODEC`
to an instance. Client and service both find it here. Files whose names start with an underscore
are not searched.
"""

import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from importlib import import_module
from typing import Any

from gradwire.protocol.codecs._base import BLOCK, BlockCodec, Codec, TensorCodec, feed_back
from gradwire.protocol.codecs._reading import lowercase_keys, number, parse_label, unboxed
from gradwire.protocol.errors import Invalid, quoted, suggestion

__all__ = ["BLOCK", "CODECS", "BlockCodec", "Codec", "TensorCodec", "codec_of", "feed_back"]


def _find_codecs() -> dict[str, Codec]:
    files = [file.name for file in pkgutil.iter_modules(__path__) if not file.name.startswith("_")]
    codecs = [import_module(f"{__name__}.{file}").CODEC for file in files]
    return {codec.name: codec for codec in sorted(codecs, key=lambda codec: codec.name)}


CODECS = _find_codecs()
"""Every codec by name, in order of name, with its default options."""


def codec_of(given: object) -> Codec:
    """The codec that a name, a label or a mapping of `name` and options stands for.

    Raises:
        Invalid: It stands for none.
    """
    given = unboxed(given)
    if isinstance(given, Codec):
        return given
    if isinstance(given, str):
        return _labelled(given)
    if isinstance(given, Mapping):
        return _configured(lowercase_keys(given))
    raise Invalid(
        f'{quoted(given)} is not a codec; give a name, such as "int8", or a name with options,'
        ' such as {"name": "low_rank", "rank": 16}.'
    )


@lru_cache(maxsize=64)  # Each lossy reply has a label.
def _labelled(label: str) -> Codec:
    return _configured(parse_label(label))


def _configured(given: dict[str, Any]) -> Codec:
    name = unboxed(given.pop("name", None))
    if not isinstance(name, str):
        raise Invalid(f'A codec needs a "name"; {suggestion("", CODECS)}')
    codec = CODECS.get(name.strip().lower())
    if codec is None:
        raise Invalid(f"There is no codec {quoted(name)}; {suggestion(name, CODECS)}")
    options = codec.options
    for key, value in given.items():
        if key not in options:
            advice = suggestion(key, options) if options else "it takes none."
            raise Invalid(f"The codec {codec.name} has no option {quoted(key)}; {advice}")
        options[key] = number(value, type(options[key]), f"The {key} of {codec.name}")
    return replace(codec, **options) if given else codec

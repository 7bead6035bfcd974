"""The lossy encodings of a raw body, which a session chooses with its `wire` setting.

To add one, put a file in this folder that subclasses `Codec` and sets `CODEC` to an instance.
Client and service both find it here. Files whose names start with an underscore are not searched.
"""

import pkgutil
from importlib import import_module

from gradwire.protocol.codecs._base import BLOCK, Codec

__all__ = ["BLOCK", "CODECS", "Codec"]


def _find_codecs() -> dict[str, Codec]:
    files = [file.name for file in pkgutil.iter_modules(__path__) if not file.name.startswith("_")]
    codecs = [import_module(f"{__name__}.{file}").CODEC for file in files]
    return {codec.name: codec for codec in sorted(codecs, key=lambda codec: codec.name)}


CODECS = _find_codecs()
"""Every codec by name, in order of name."""

"""A session's `wire` setting: the codec of each direction."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from gradwire.protocol.codecs import Codec, codec_of
from gradwire.protocol.codecs._reading import lowercase_keys, unboxed
from gradwire.protocol.errors import Invalid, quoted, suggestion


class Wire(NamedTuple):
    """The codecs of gradients (`up`) and of deltas (`down`). None is lossless."""

    up: Codec | None
    down: Codec | None

    @classmethod
    def read(cls, setting: object) -> Wire:
        """Read None, one codec for both directions, or a mapping of `up` and `down` to codecs.

        Raises:
            Invalid: The setting is none of these.
        """
        if isinstance(setting, Wire):
            return setting
        setting = unboxed(setting)
        if isinstance(setting, Mapping) and "name" not in (given := lowercase_keys(setting)):
            for key in given:
                if key not in cls._fields:
                    advice = suggestion(key, ["name", *cls._fields])
                    raise Invalid(
                        f'A wire has a codec\'s "name" and options, or "up" and "down", but not'
                        f" {quoted(key)} without a name; {advice}"
                    )
            return cls(_direction(given.get("up")), _direction(given.get("down")))
        codec = _direction(setting)
        return cls(codec, codec)

    @property
    def setting(self) -> str | dict[str, Any] | None:
        """The shortest JSON value that `read` turns into this, with every option filled in."""
        up, down = (codec.setting if codec else None for codec in self)
        return up if self.up == self.down else {"up": up, "down": down}


def _direction(given: object) -> Codec | None:
    is_empty = isinstance(given, Mapping | list) and not given  # R's and MATLAB's null.
    return None if given is None or is_empty else codec_of(given)

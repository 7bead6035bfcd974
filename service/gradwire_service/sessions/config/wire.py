"""The `wire` setting, as pydantic checks and describes it. `protocol/` gives it its meaning."""

from typing import Annotated, Any

from pydantic import PlainValidator, WithJsonSchema

from gradwire.protocol.codecs import CODECS
from gradwire.protocol.errors import Invalid
from gradwire.protocol.wire import Wire


def _canonical(given: Any) -> Any:
    try:
        return Wire.read(given).setting
    except Invalid as error:
        raise ValueError(error.detail) from None


def _object(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _schema() -> dict[str, Any]:
    name, null = {"type": "string", "enum": list(CODECS)}, {"type": "null"}
    options = {
        option: {"type": "integer" if isinstance(default, int) else "number"}
        for codec in CODECS.values()
        for option, default in codec.options.items()
    }
    codecs = [name, _object(name=name, **options) | {"required": ["name"]}]
    direction = {"anyOf": [*codecs, null]}
    return {"anyOf": [*codecs, _object(up=direction, down=direction), null]}


WireSetting = Annotated[Any, PlainValidator(_canonical), WithJsonSchema(_schema())]

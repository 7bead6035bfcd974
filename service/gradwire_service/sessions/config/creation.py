"""A new session's id, layout and settings, from what its caller wrote."""

import math
import re
import secrets
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from pydantic import Field

from gradwire.protocol.errors import Invalid, quoted
from gradwire.protocol.layout import Layout, Shape
from gradwire_service.optim import Options
from gradwire_service.sessions.config.limits import Limits
from gradwire_service.sessions.config.quantities import IN_ANY_CASE
from gradwire_service.sessions.config.settings import Settings, parse, unboxed

ID_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$"
_LONGEST_SIDE, _MOST_SIDES = 2**40, 32
Dimensions = Annotated[
    list[Annotated[int, Field(ge=0, le=_LONGEST_SIDE)]], Field(max_length=_MOST_SIDES)
]
_PlainDimensions = Annotated[
    list[Annotated[int, msgspec.Meta(ge=0, le=_LONGEST_SIDE)]], msgspec.Meta(max_length=_MOST_SIDES)
]
is_id = re.compile(ID_PATTERN).fullmatch


class NamedShape(Options):
    name: str
    shape: Dimensions
    offset: int | None = Field(None, description="Ignored, so that a `layout` can be sent back.")


class _PlainShape(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    name: str
    shape: _PlainDimensions
    offset: int | None = None


class Form(Options):
    shapes: list[NamedShape] = Field(min_length=1)
    dtype: Annotated[Literal["float32", "float64"], IN_ANY_CASE] = "float64"


def read_id(given: Any) -> str:
    """An id as a caller wrote it; or given none, an unguessable one."""
    if (id := unboxed(given)) in (None, {}, []):
        return secrets.token_hex(16)
    if type(id) not in (str, int) or not is_id(str(id)):
        raise Invalid(
            f"id {quoted(id)} cannot be used. Write up to 128 letters, digits, '.', '_' and '-', "
            "starting with a letter or digit."
        )
    return str(id)


def listed_shapes(given: Any) -> Any:
    """MATLAB writes a list of one object as that object."""
    is_one = isinstance(given, dict) and "shape" in given and isinstance(given.get("name"), str)
    return [given] if is_one else given


def read_creation(given: Mapping[str, Any], limits: Limits) -> tuple[Layout, bool, Settings]:
    """The layout, whether the caller fixed its order, and the settings."""
    settings = Settings.read({k: v for k, v in given.items() if k not in ("shapes", "dtype")})
    shapes = listed_shapes(given.get("shapes"))
    if not shapes or not isinstance(shapes, list | dict):
        raise Invalid('Give params, as in {"w":[1,2]}, or shapes, as in {"w":[2,3]}.')
    limits.check("max_tensors", len(shapes), "The number of tensors")
    plain = _plain_shapes(shapes)
    # With plain shapes, one tensor stands in for them all while the dtype is read.
    listed = [{"name": "", "shape": []}] if plain else _as_list(shapes)
    form = parse(Form, {"shapes": listed, "dtype": given.get("dtype")})
    names, sides = plain or zip(*((each.name, each.shape) for each in form.shapes), strict=True)
    by_name: dict[str, Shape] = dict(zip(names, map(tuple, sides), strict=True))
    if len(by_name) < len(names):
        ((name, _),) = Counter(names).most_common(1)
        raise Invalid(f"shapes has {quoted(name)} twice; give each tensor its own name.")
    limits.check("max_name_length", max(map(len, by_name)), "The longest tensor name")
    alike = Counter(by_name.values()).items()
    extent = sum(count * math.prod(n or 1 for n in shape) for shape, count in alike)
    limits.check("max_parameters", extent, "The number of parameters")
    return Layout(by_name, form.dtype), isinstance(shapes, list), settings


def _plain_shapes(given: list[Any] | dict[str, Any]) -> tuple[list[str], list[list[int]]] | None:
    """The names and shapes, if all are written just as the schema has them.

    `NamedShape` also reads what other languages write, and explains faults, but is much slower.
    """
    try:
        if isinstance(given, dict):
            named = msgspec.convert(given, dict[str, _PlainDimensions])
            return list(named), list(named.values())
        tensors = msgspec.convert(given, list[_PlainShape])
    except msgspec.ValidationError:
        return None
    return [tensor.name for tensor in tensors], [tensor.shape for tensor in tensors]


def _as_list(shapes: list[Any] | dict[str, Any]) -> list[Any]:
    if isinstance(shapes, list):
        return shapes
    return [
        parse(NamedShape, {"name": name, "shape": shape}, f"shapes.{name}")
        for name, shape in shapes.items()
    ]

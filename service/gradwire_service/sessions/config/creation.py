"""A new session's id, layout and settings, from what its caller wrote."""

import math
import re
import secrets
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from gradwire.protocol.errors import Invalid, quoted
from gradwire.protocol.layout import Layout, Shape
from gradwire_service.optim import Options
from gradwire_service.sessions.config.limits import Limits
from gradwire_service.sessions.config.settings import IN_ANY_CASE, Settings, parse, unboxed

ID_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$"
Dimensions = Annotated[list[Annotated[int, Field(ge=0, le=2**40)]], Field(max_length=32)]
is_id = re.compile(ID_PATTERN).fullmatch


class NamedShape(Options):
    name: str
    shape: Dimensions
    offset: int | None = Field(None, description="Ignored, so that a `layout` can be sent back.")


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
    ordered = isinstance(shapes, list)
    if isinstance(shapes, dict):
        shapes = [
            parse(NamedShape, {"name": name, "shape": shape}, f"shapes.{name}")
            for name, shape in shapes.items()
        ]
    form = parse(Form, {"shapes": shapes, "dtype": given.get("dtype")})
    by_name: dict[str, Shape] = {tensor.name: tuple(tensor.shape) for tensor in form.shapes}
    if len(by_name) < len(form.shapes):
        ((name, _),) = Counter(tensor.name for tensor in form.shapes).most_common(1)
        raise Invalid(f"shapes has {quoted(name)} twice; give each tensor its own name.")
    limits.check("max_name_length", max(map(len, by_name)), "The longest tensor name")
    extent = sum(math.prod(n or 1 for n in shape) for shape in by_name.values())
    limits.check("max_parameters", extent, "The number of parameters")
    return Layout(by_name, form.dtype), ordered, settings

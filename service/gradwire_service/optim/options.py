"""Settings as people and other languages write them, checked once and then frozen."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from gradwire.protocol.errors import quoted, suggestion

_LISTS = (list, tuple, Sequence)


class Options(BaseModel):
    """A scalar may come as a one-element list and the reverse, and a number as a string."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, serialize_by_alias=True
    )

    @model_validator(mode="before")
    @classmethod
    def _fit_to_fields(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        known = {field.alias or name: field for name, field in cls.model_fields.items()}
        fitted = dict(given)
        for key, value in given.items():
            if key in known:
                fitted[key] = _fit(key, value, known[key].annotation)
            elif cls.model_config["extra"] == "forbid":
                raise ValueError(f"unknown key {quoted(key)}: {suggestion(str(key), known)}")
        return fitted


def _fit(key: str, value: Any, annotation: Any) -> Any:
    """`value`, boxed or unboxed as the annotation asks."""
    choices = _choices(annotation)
    if value is None or Any in choices:
        return value
    lists = [choice for choice in choices if (get_origin(choice) or choice) in _LISTS]
    if isinstance(value, list | tuple):
        if len(lists) == 1:
            return _fit_items(key, value, lists[0])
        if not lists and len(value) == 1:
            value = value[0]
    elif len(lists) == len(choices) == 1:
        return _fit_items(key, [value], lists[0])
    if isinstance(value, bool) and bool not in choices and (int in choices or float in choices):
        raise ValueError(f"{key} takes a number, not {str(value).lower()}")
    return value


def _fit_items(key: str, items: Sequence[Any], annotation: Any) -> list[Any]:
    kinds = [kind for kind in get_args(annotation) if kind is not Ellipsis] or [Any]
    return [_fit(key, item, kinds[min(i, len(kinds) - 1)]) for i, item in enumerate(items)]


def _choices(annotation: Any) -> list[Any]:
    """The types that an annotation allows, apart from None."""
    origin = get_origin(annotation)
    if origin is Annotated:
        return _choices(get_args(annotation)[0])
    if origin in (Union, UnionType):
        return [choice for member in get_args(annotation) for choice in _choices(member)]
    return [] if annotation is NoneType else [annotation]


def _require_name(schema: dict[str, Any]) -> None:
    # The default is for Python callers, who pick the class; in JSON only the name picks it.
    schema["required"] = ["name", *schema.get("required", [])]


class Named(Options):
    """One of several alternatives, told apart by `name`."""

    model_config = ConfigDict(json_schema_extra=_require_name)

    name: str

    @classmethod
    def alternatives(cls) -> dict[str, Any]:
        """Every subclass that has a name of its own."""
        name = cls.model_fields["name"]
        found = {} if name.is_required() else {name.default: cls}
        for subclass in cls.__subclasses__():
            found |= subclass.alternatives()
        return found


def any_of(kind: str, classes: Mapping[str, type[Named]]) -> Any:
    """The type of a field that takes one of `classes`, as a bare name or as an object."""

    def with_known_name(given: Any) -> Any:
        given = _fit(kind, given, str)
        if isinstance(given, Named):
            return given
        options = given if isinstance(given, Mapping) else {"name": given}
        name = _fit("name", options.get("name"), str)
        if not isinstance(name, str):
            raise ValueError(f'give the {kind} a "name": {suggestion("", classes)}')
        if name.lower() not in classes:
            raise ValueError(f"unknown {kind} {quoted(name)}: {suggestion(name, classes)}")
        return {**options, "name": name.lower()}

    union = functools.reduce(operator.or_, classes.values())
    bare_name = Literal[tuple(classes)]  # type: ignore[valid-type]
    return Annotated[
        union,
        Field(discriminator="name"),
        BeforeValidator(with_known_name, json_schema_input_type=bare_name | union),
    ]

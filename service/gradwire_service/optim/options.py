"""Settings as people and other languages write them, checked once and then frozen."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, model_validator

from gradwire.protocol.errors import quoted, suggestion

_LISTS = (list, tuple, Sequence)
_WITH_EXPONENT = re.compile(r"\s*[-+]?[0-9]+\.?[0-9]*[eE][-+]?[0-9]+\s*").fullmatch


class Options(BaseModel):
    """A scalar may come as a one-element list and the reverse, and a number as a string."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, serialize_by_alias=True
    )

    @model_validator(mode="before")
    @classmethod
    def _fit_to_fields(cls, given: Any) -> Any:
        known = _annotations(cls)
        if isinstance(given, str | float | int | list):
            keys = ", ".join(list(known)[:4])
            raise ValueError(f"write an object with keys such as {keys}, not {quoted(given)}")
        if not isinstance(given, Mapping):
            return given
        fitted = {}
        for key, value in given.items():
            if key not in known and cls.model_config["extra"] == "forbid":
                raise ValueError(f"unknown key {quoted(key)}: {cls.advice_on(str(key))}")
            if isinstance(value, dict) and not value and key in _required_lists(cls):
                value = []  # Lua has one empty table for both.
            if not _is_absent(value, known.get(key, float)):
                fitted[key] = fit(key, value, known.get(key, Any))
        return fitted

    @classmethod
    def advice_on(cls, unknown_key: str) -> str:
        return suggestion(unknown_key, _annotations(cls))


@functools.cache
def _annotations(model: type[BaseModel]) -> dict[str, Any]:
    return {field.alias or name: field.annotation for name, field in model.model_fields.items()}


@functools.cache
def _required_lists(model: type[BaseModel]) -> set[str]:
    required = [name for name, field in model.model_fields.items() if field.is_required()]
    return {name for name in required if _lists_among(_annotations(model)[name])}


def _is_absent(value: Any, annotation: Any) -> bool:
    """Null asks for the default. R writes it as {}, and MATLAB as []."""
    if isinstance(value, list) and not value:
        return not (Any in choices_in(annotation) or _lists_among(annotation))
    return value is None or (isinstance(value, dict) and not value)


def fit(key: str, value: Any, annotation: Any) -> Any:
    """`value`, boxed or unboxed as the annotation asks."""
    choices = choices_in(annotation)
    if value is None or Any in choices:
        return value
    lists = _lists_among(annotation)
    if isinstance(value, list | tuple):
        if len(lists) == 1:
            return _fit_items(key, value, lists[0])
        if not lists and len(value) == 1:
            value = value[0]
    elif len(lists) == len(choices) == 1:
        return _fit_items(key, [value], lists[0])
    if isinstance(value, bool) and bool not in choices and (int in choices or float in choices):
        raise ValueError(f"{key} takes a number, not {str(value).lower()}")
    if isinstance(value, str) and int in choices:
        return with_exponent_read(value)
    return value


def with_exponent_read(count: Any) -> Any:
    """YAML leaves 1e4 as text, and R writes 100000 as 1e+05."""
    return float(count) if isinstance(count, str) and _WITH_EXPONENT(count) else count


def _fit_items(key: str, items: Sequence[Any], annotation: Any) -> list[Any]:
    kinds = [kind for kind in get_args(annotation) if kind is not Ellipsis] or [Any]
    if len(kinds) > 1 and len(items) != len(kinds):
        raise ValueError(f"{key} takes a list of {len(kinds)} values, not {len(items)}")
    return [fit(key, item, kinds[min(i, len(kinds) - 1)]) for i, item in enumerate(items)]


@functools.cache
def _lists_among(annotation: Any) -> list[Any]:
    return [choice for choice in choices_in(annotation) if (get_origin(choice) or choice) in _LISTS]


@functools.cache
def choices_in(annotation: Any) -> list[Any]:
    """The types that an annotation allows, apart from None."""
    origin = get_origin(annotation)
    if origin is Annotated:
        return choices_in(get_args(annotation)[0])
    if origin in (Union, UnionType):
        return [choice for member in get_args(annotation) for choice in choices_in(member)]
    return [] if annotation is NoneType else [annotation]


def _require_name(schema: dict[str, Any]) -> None:
    # The default is for Python callers, who pick the class; in JSON only the name picks it.
    schema["required"] = ["name", *schema.get("required", [])]


class Named(Options):
    """One of several alternatives, told apart by `name`."""

    model_config = ConfigDict(json_schema_extra=_require_name)

    name: str

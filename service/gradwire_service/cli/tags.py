"""Tags as they are typed after `--tag`, and as tables show them."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer

from gradwire_service.api.assignments import json_or_word

Tags = Sequence[str] | Mapping[str, Any]

TagOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--tag", "-t", metavar="TAG", help="A word or `KEY=VALUE` to find it by. May be repeated."
    ),
]


def with_typed(held: Any, typed: Sequence[str]) -> Tags:
    """`held` plus the typed tags. Words alone make a list; beside keys, a word is a true key."""
    if not isinstance(held, dict):
        words = [word for word in held if isinstance(word, str)] if isinstance(held, list) else []
        if not any("=" in tag for tag in typed):
            return list(dict.fromkeys([*words, *typed]))
        held = dict.fromkeys(words, True)
    tags = dict(held)
    for tag in typed:
        key, equals, text = tag.partition("=")
        if not key:
            raise typer.BadParameter(f"{tag!r} is not a word or KEY=VALUE.", param_hint="--tag")
        tags[key] = _value(text) if equals else True
    return tags


def shown(tags: Tags | None) -> str:
    if not isinstance(tags, Mapping):
        return " ".join(tags or ())
    return " ".join(
        f"{key}={tag if isinstance(tag, str) else json.dumps(tag)}" for key, tag in tags.items()
    )


def _value(text: str) -> Any:
    """A number or a boolean only if it prints back the same, so that version 1.10 is not 1.1."""
    value = json_or_word(text)
    return value if isinstance(value, int | float) and json.dumps(value) == text else text

"""What the commands that call a service have in common."""

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from gradwire import Client

SessionId = Annotated[str, typer.Argument(metavar="SESSION", help="The session's id.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Url = Annotated[
    str | None,
    typer.Option(
        "--url",
        envvar="GRADWIRE_URL",
        metavar="URL",
        help="Where the service is.",
        show_default="http://127.0.0.1:8000",
        rich_help_panel="Connection",
    ),
]
Token = Annotated[
    str | None,
    typer.Option(
        "--token",
        envvar="GRADWIRE_TOKEN",
        metavar="SECRET",
        help="The bearer token. Prefer the variable: other users can see a command's flags.",
        rich_help_panel="Connection",
    ),
]


def connect(url: str | None, token: str | None) -> "Client":
    from gradwire import Client

    return Client(url, token)


def print_json(document: Any, indent: int | None = 2) -> None:
    print(json.dumps(document, indent=indent), flush=True)


def parse_settings(assignments: list[str]) -> dict[str, Any]:
    """Turn `optimizer.lr=0.1` into `{"optimizer": {"lr": 0.1}}`. What is not JSON is a string."""
    settings: dict[str, Any] = {}
    for assignment in assignments:
        path, equals, text = assignment.partition("=")
        *parents, key = path.split(".")
        if not (equals and key and all(parents)):
            raise typer.BadParameter(
                f"{assignment!r} is not KEY=VALUE, as in optimizer.lr=0.01.", param_hint="--set"
            )
        _merge(settings, [*parents, key], _value(text))
    return settings


def _value(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=str)
    except ValueError:
        return text


def _merge(settings: dict[str, Any], path: list[str], value: Any) -> None:
    key, *rest = path
    old = settings.get(key)
    if rest:
        settings[key] = _as_object(old)
        _merge(settings[key], rest, value)
    elif isinstance(old, dict) and isinstance(value, str | dict):
        old.update(_as_object(value))
    else:
        settings[key] = value


def _as_object(value: Any) -> dict[str, Any]:
    """A name stands for `{"name": name}`, so that `optimizer=sgd` can be given options."""
    if isinstance(value, str):
        return {"name": value}
    return value if isinstance(value, dict) else {}

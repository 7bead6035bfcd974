"""What the commands that call a service have in common."""

import json
import re
from collections.abc import Collection
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from gradwire_service.api.assignments import assign, json_or_word

if TYPE_CHECKING:
    from gradwire import Client
    from gradwire.transport.effects import Operation

T = TypeVar("T")
SessionId = Annotated[str, typer.Argument(metavar="SESSION", help="The session's id.")]
SessionIds = Annotated[list[str], typer.Argument(metavar="SESSION...", help="The sessions' ids.")]
Shards = Annotated[
    int | None,
    typer.Option("--shards", metavar="N", min=1, help="Cut the parameters into this many slices."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Url = Annotated[
    str | None,
    typer.Option(
        "--url",
        envvar="GRADWIRE_URL",
        metavar="URL",
        help="Where the service is. Separate the URLs of several replicas with commas.",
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


def checked_name(name: str | None) -> str | None:
    """An empty one, as from an unset variable, must not stand for the caller's own."""
    if name is not None and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*|-", name):
        raise typer.BadParameter(f"{name!r} is not a name. For no name, write -.")
    return name


Owner = Annotated[
    str | None,
    typer.Option(
        "--owner",
        metavar="NAME",
        help="With an admin's token: act on this name's sessions. `-` is those of no name.",
        callback=checked_name,
        rich_help_panel="Connection",
    ),
]


def connect(url: str | None, token: str | None, owner: str | None = None) -> "Client":
    """`owner` takes the place of any that the URL has."""
    from gradwire import Client
    from gradwire.transport.endpoint import read_urls

    if owner is None:
        return Client(url, token)
    return Client([f"{each.root}/owners/{owner}" for each in read_urls(url, token, None)], token)


def run(operation: "Operation[T]") -> T:
    """For the routes that the client has no call for."""
    from gradwire.transport.effects import blocking

    return blocking(lambda: operation)()


def parse_settings(assignments: list[str], reserved: Collection[str] = ()) -> dict[str, Any]:
    """Turn `optimizer.lr=0.1` into `{"optimizer": {"lr": 0.1}}`. What is not JSON is a string."""
    settings: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not (equals and all(key.split("."))):
            raise typer.BadParameter(
                f"{assignment!r} is not KEY=VALUE, as in optimizer.lr=0.01.", param_hint="--set"
            )
        assign(settings, key, json_or_word(text))
    if taken := sorted(settings.keys() & {"id", "worker", "self", *reserved}):
        raise typer.BadParameter(f"{taken[0]} is not a setting.", param_hint="--set")
    return settings


def print_json(document: Any, indent: int | None = 2) -> None:
    print(json.dumps(document, indent=indent), flush=True)

"""What the commands that call a service have in common."""

import json
from collections.abc import Collection
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gradwire_service.api.assignments import assign, json_or_word

if TYPE_CHECKING:
    from gradwire import Client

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


def connect(url: str | None, token: str | None) -> "Client":
    from gradwire import Client

    return Client(url, token)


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

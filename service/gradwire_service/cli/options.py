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

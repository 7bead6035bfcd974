"""`gradwire token`: tokens for one session."""

import sys
from enum import StrEnum
from typing import Annotated

import typer

from gradwire_service.cli import tables
from gradwire_service.cli.options import AsJson, Owner, SessionId, Token, Url, connect, print_json

app = typer.Typer(help="Make, list and revoke tokens for one session.", no_args_is_help=True)


class Role(StrEnum):
    worker = "worker"
    viewer = "viewer"


@app.command()
def create(
    id: SessionId,
    role: Annotated[Role, typer.Argument(metavar="ROLE", help="`worker` or `viewer`.")],
    worker: Annotated[
        str | None, typer.Option(metavar="NAME", help="The only name that it may use.")
    ] = None,
    ttl_seconds: Annotated[float | None, typer.Option(help="It expires after this long.")] = None,
    as_json: AsJson = False,
    owner: Owner = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """Print a new token. It cannot be shown again."""
    with connect(url, token, owner) as client:
        made = client.session(id).create_token(role.value, worker=worker, ttl_seconds=ttl_seconds)
    if as_json:
        print_json(made)
    else:
        print(made["token"])


@app.command("list")
def list_(
    id: SessionId,
    as_json: AsJson = False,
    owner: Owner = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """List the tokens that still work."""
    with connect(url, token, owner) as client:
        tokens = client.session(id).tokens()
    if as_json:
        print_json(tokens)
    elif tokens:
        tables.display(tables.tokens(tokens))
    else:
        print("This session has no tokens.", file=sys.stderr)


@app.command()
def revoke(
    id: SessionId,
    ids: Annotated[list[str], typer.Argument(metavar="ID...", help="From `token list`.")],
    owner: Owner = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """End tokens at once, on every replica."""
    with connect(url, token, owner) as client:
        session = client.session(id)
        for each in ids:
            session.revoke_token(each)

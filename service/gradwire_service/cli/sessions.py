"""The commands that list, show, copy and delete sessions."""

import sys
from typing import Annotated

import typer

from gradwire_service.cli import tables, tags
from gradwire_service.cli.options import (
    AsJson,
    SessionId,
    SessionIds,
    Shards,
    Token,
    Url,
    connect,
    parse_settings,
    print_json,
)


def list_(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[WORD...]",
            help="Only sessions that have each word in their id, optimizer, mode or tags.",
        ),
    ] = None,
    as_json: AsJson = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """List the sessions, in order of id."""
    with connect(url, token) as client:
        summaries = client.sessions(" ".join(words or ()))
    if as_json:
        print_json(summaries)
    elif summaries:
        tables.display(tables.sessions(summaries))
    elif words:
        print("No session matches.", file=sys.stderr)
    else:
        print(f"No sessions yet. Try: gradwire demo --url {client.url}", file=sys.stderr)


def show(id: SessionId, as_json: AsJson = False, url: Url = None, token: Token = None) -> None:
    """Show a session's progress, metrics, settings, workers and tensors."""
    with connect(url, token) as client:
        session = client.session(id)
        if as_json:
            print_json(session.settings)
        else:
            tables.display(tables.description(session.settings, session.history(points=2)))


def fork(
    id: SessionId,
    new_id: Annotated[
        str | None, typer.Argument(metavar="[NEW]", help="The copy's id; by default, a random one.")
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            "-s",
            metavar="KEY=VALUE",
            help="A setting to change in the copy, such as `optimizer.lr=0.01`. The value is JSON "
            "or a bare word. May be repeated.",
        ),
    ] = None,
    shards: Shards = None,
    typed_tags: tags.TagOptions = None,
    as_json: AsJson = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """Copy a session with its optimizer's state and its tags, and print the copy's id."""
    given = [] if shards is None else [f"shards={shards}"]
    settings = parse_settings([*given, *(assignments or [])])
    with connect(url, token) as client:
        session = client.session(id)
        if typed_tags:
            held = settings.get("tags", session.settings.get("tags"))
            settings["tags"] = tags.with_typed(held, typed_tags)
        copy = session.fork(new_id, **settings)
    if as_json:
        print_json(copy.settings)
    else:
        print(copy.id)


def delete(
    ids: SessionIds,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    as_json: AsJson = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """Delete sessions for good. On a terminal, it asks first.

    If one of them does not exist, none is deleted.
    """
    ids = list(dict.fromkeys(ids))
    with connect(url, token) as client:
        sessions = [client.session(id) for id in ids]
        if not yes and sys.stdin.isatty():
            typer.confirm(f"Delete {', '.join(ids)} for good?", abort=True, err=True)
        for session in sessions:
            session.delete()
            if not as_json:
                print(f"Deleted {session.id}")
    if as_json:
        print_json({"deleted": ids})

"""The commands that list, show, copy and delete sessions."""

import sys
from typing import Annotated

import typer

from gradwire_service.cli import owners, tables, tags
from gradwire_service.cli.options import (
    AsJson,
    Owner,
    SessionId,
    Shards,
    Token,
    Url,
    connect,
    parse_settings,
    print_json,
    run,
)


def list_(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[WORD...]",
            help="Only sessions that have each word in their id, optimizer, mode or tags.",
        ),
    ] = None,
    every_owner: Annotated[
        bool, typer.Option("--all", help="With an admin's token: every name's, with their owners.")
    ] = False,
    as_json: AsJson = False,
    owner: Owner = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """List the sessions, in order of id."""
    with connect(url, token, owner) as client:
        search = " ".join(words or ())
        summaries = (
            owners.all_sessions(client, search, owner) if every_owner else client.sessions(search)
        )
        if as_json:
            print_json(summaries)
        elif summaries:
            tables.display(tables.sessions(summaries))
        elif words:
            print("No session matches.", file=sys.stderr)
        elif owner:
            print(owners.has_none(client, owner), file=sys.stderr)
        else:
            print(f"No sessions yet. Try: gradwire demo --url {client.url}", file=sys.stderr)


def show(
    id: SessionId,
    as_json: AsJson = False,
    owner: Owner = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """Show a session's progress, metrics, settings, workers and tensors."""
    with connect(url, token, owner) as client:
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
    owner: Owner = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """Copy a session with its optimizer's state and its tags, and print the copy's id."""
    given = [] if shards is None else [f"shards={shards}"]
    settings = parse_settings([*given, *(assignments or [])])
    with connect(url, token, owner) as client:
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
    ids: owners.Chosen = None,
    every: owners.AllOfOwner = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    as_json: AsJson = False,
    owner: Owner = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """Delete sessions for good, even those that cannot be loaded. On a terminal, it asks first.

    If one of them does not exist, none is deleted.
    """
    from gradwire import deleting
    from gradwire.session import session_path

    owners.check_choice(ids, every, owner)
    if every and not (yes or sys.stdin.isatty()):
        raise typer.BadParameter("With no terminal to ask on, it needs --yes.", param_hint="--all")
    with connect(url, token, owner) as client:
        # One that is not listed is asked for, so that the service says why.
        chosen = {
            id: client.session(id).settings["created_at"] if created_at is None else created_at
            for id, created_at in owners.choose(client, ids).items()
        }
        if chosen and not yes and sys.stdin.isatty():
            whose = f" of {owner}" * (owner not in (None, "-"))
            typer.confirm(f"Delete {', '.join(chosen)}{whose} for good?", abort=True, err=True)
        for id, created_at in chosen.items():
            run(deleting.delete(client.link.pinned(id), session_path(id), created_at))
            if not as_json:
                print(f"Deleted {id}")
        if not (chosen or as_json):
            print(owners.has_none(client, owner), file=sys.stderr)
    if as_json:
        print_json({"deleted": list(chosen)})

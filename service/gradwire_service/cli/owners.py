"""The sessions of other names, which only an admin's token reaches."""

import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gradwire_service.cli.options import (
    AsJson,
    Owner,
    Token,
    Url,
    checked_name,
    connect,
    print_json,
    run,
)
from gradwire_service.cli.text import printable

if TYPE_CHECKING:
    from gradwire import Client, GradwireError
    from gradwire.transport.effects import Operation
    from gradwire.transport.messages import Reply

Chosen = Annotated[
    list[str] | None, typer.Argument(metavar="[SESSION...]", help="The sessions' ids.")
]
AllOfOwner = Annotated[
    bool, typer.Option("--all", help="Every session of `--owner`, in place of ids.")
]


def all_sessions(client: "Client", search: str, owner: str | None) -> list[dict[str, Any]]:
    """Every owner's summaries, or one's, each with `owner`."""
    from gradwire.stepping.options import escape

    route = f"/admin/sessions?limit=1000&search={escape(search)}"
    route += f"&owner={escape(owner)}" if owner else ""
    summaries: list[dict[str, Any]] = []
    after = ""
    while after is not None:
        page = run(client.link.call("GET", f"{route}&after={escape(after)}"))
        summaries += page["sessions"]
        after = page["next"]
    return summaries


def has_none(client: "Client", owner: str | None) -> str:
    """Says that this owner has no sessions, and whether the name may be misspelt."""
    from gradwire.protocol.errors import Forbidden, NotFound, suggestion

    said = f"The owner {owner} has no sessions."
    with suppress(Forbidden, NotFound):  # Then the caller is no admin, and the name is its own.
        names = [*run(client.link.call("GET", "/admin/names"))["names"], "-"]
        if owner and owner not in names:
            return f"{said} No token has that name; {suggestion(owner, names)}"
    return said


def check_choice(ids: list[str] | None, every: bool, owner: str | None) -> None:
    if bool(ids) == every:
        raise typer.BadParameter("Give the sessions' ids, or else --all.", param_hint="SESSION")
    if every and owner is None:
        raise typer.BadParameter(
            "Say whose sessions with --owner NAME, or --owner - for those of no name.",
            param_hint="--all",
        )


def choose(client: "Client", ids: list[str] | None) -> dict[str, float | None]:
    """These sessions, or else all, each with its `created_at` if it exists.

    That comes from the list, which also has the sessions that cannot be loaded.
    """
    listed = {summary["id"]: summary["created_at"] for summary in client.sessions()}
    return {id: listed.get(id) for id in ids} if ids else listed


def reassign(
    to: Annotated[
        str,
        typer.Option(
            "--to", metavar="NAME", help="The new owner; `-` is no name.", callback=checked_name
        ),
    ],
    ids: Chosen = None,
    every: AllOfOwner = False,
    new_id: Annotated[
        str | None, typer.Option("--as", metavar="NEW", help="A new id, for a single session.")
    ] = None,
    as_json: AsJson = False,
    owner: Owner = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """Move sessions from `--owner` to another name. It needs an admin's token.

    One that is refused stays where it is, and the others still move. It is safe to run again.
    """
    from gradwire.protocol.errors import Conflict, NotFound, StoreFull, TooLarge

    check_choice(ids, every, owner)
    if new_id is not None and len(ids or ()) != 1:
        raise typer.BadParameter("It needs exactly one session.", param_hint="--as")
    moved: list[str] = []
    refusals: list[GradwireError] = []
    with connect(url, token, owner) as client:
        for id, created_at in (chosen := choose(client, ids)).items():
            body = {"owner": to, "id": new_id, "created_at": created_at or None}
            try:
                now = _move(client, id, body)
            except (Conflict, NotFound, StoreFull, TooLarge) as refusal:
                if len(chosen) == 1:
                    raise
                refusals.append(refusal)
                print(printable(f"gradwire: {id}: {refusal.detail}"), file=sys.stderr)
                continue
            moved.append(id)
            if not as_json:
                print(f"Moved {id} to {to}" + f" as {now['id']}" * (now["id"] != id))
        if not (chosen or as_json):
            print(has_none(client, owner), file=sys.stderr)
    if as_json:
        print_json({"reassigned": moved})
    if refusals:
        raise type(refusals[0])(f"{len(refusals)} of {len(chosen)} sessions were not moved.")


def _move(client: "Client", id: str, body: dict[str, Any]) -> Any:
    """A full store is not waited for, since the next session may be one that fits."""
    from gradwire.protocol.errors import StoreFull
    from gradwire.session import session_path
    from gradwire.transport.link import json_request

    link = client.link.pinned(id)
    request = json_request("POST", f"{session_path(id)}/reassign", body)

    def attempt(timeout_scale: float) -> "Operation[Reply | StoreFull]":
        try:
            return (yield from link.send(request, timeout_scale))
        except StoreFull as error:
            return error

    if isinstance(outcome := run(link.resend(attempt)), StoreFull):
        raise outcome
    return outcome.json()

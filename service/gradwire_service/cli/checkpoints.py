"""The commands that move a whole session to and from a safetensors file."""

import re
import secrets
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gradwire_service.cli.drafts import name_if_free
from gradwire_service.cli.options import (
    AsJson,
    Owner,
    SessionId,
    Shards,
    Token,
    Url,
    connect,
    print_json,
)
from gradwire_service.cli.text import printable

if TYPE_CHECKING:
    from gradwire import Conflict, Session

_PIPE = "-"


def export(
    id: SessionId,
    file: Annotated[
        str | None,
        typer.Argument(
            metavar="[FILE]", help="By default SESSION.safetensors; `-` is standard output."
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", "-f", help="Overwrite the file.")] = False,
    as_json: AsJson = False,
    owner: Owner = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """Save a session as one safetensors file, and print its path.

    The file has the parameters, the optimizer's state, the settings and the history. It is
    written whole or not at all.
    """
    if file == _PIPE:
        if as_json or sys.stdout.isatty():
            raise typer.BadParameter("`-` needs a pipe, and no --json.", param_hint="FILE")
        with connect(url, token, owner) as client:
            sys.stdout.buffer.write(client.session(id).checkpoint())
        sys.stdout.flush()
        return
    with connect(url, token, owner) as client:
        session = client.session(id)
        path = _destination(Path(file or "."), session.id, force)
        try:
            if force:
                session.save(path)
            else:
                _save_new(session, path)
        except OSError as error:
            error.filename = path  # Report the user's path, and not the temporary file's.
            raise
    if as_json:
        print_json({"id": session.id, "path": str(path), "bytes": path.stat().st_size})
    else:
        print(printable(str(path)))


def _destination(path: Path, id: str, force: bool) -> Path:
    from gradwire import Invalid

    if path.is_dir():
        path /= f"{id}.safetensors"
    if path.exists() and not path.is_file():  # Saving would replace a device with a file.
        raise Invalid(f"{path} is not a regular file. Give `-` to write to a pipe.")
    if path.exists() and not force:
        raise _exists(path)
    return path


def _save_new(session: "Session", path: Path) -> None:
    """Another export may take the name during the download."""
    final = path.resolve()
    draft = final.with_name(f".gradwire-{secrets.token_hex(8)}.part")
    try:
        session.save(draft)
        if not name_if_free(draft, final):
            raise _exists(path)
    finally:
        draft.unlink(missing_ok=True)


def _exists(path: Path) -> "Conflict":
    from gradwire import Conflict

    return Conflict(f"{path} exists. Give another name, or --force to overwrite it.")


def import_(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="A checkpoint; `-` is standard input.")
    ],
    id: Annotated[
        str | None,
        typer.Argument(
            metavar="[SESSION]", help="The id to give it; by default, the file's name less suffix."
        ),
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Put an existing session back to the checkpoint.")
    ] = False,
    shards: Shards = None,
    as_json: AsJson = False,
    owner: Owner = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """Make a session from a checkpoint, and print its id."""
    from gradwire import Conflict, NotFound

    if id is None and file != _PIPE:
        id = re.sub(r"[^A-Za-z0-9._-]+", "-", Path(file).stem).strip("._-") or None
    with connect(url, token, owner) as client:
        try:
            source = sys.stdin.buffer if file == _PIPE else file
            session = client.restore(source, id=id, replace=replace, shards=shards)
        except Conflict as error:
            if id is not None and not replace:
                with suppress(NotFound):  # Then the cause is another, such as a newer format.
                    client.session(id)
                    raise Conflict(
                        f"The session {id} exists. Give another id, or --replace to overwrite it."
                    ) from error
            raise
    if as_json:
        print_json(session.settings)
    else:
        print(session.id)

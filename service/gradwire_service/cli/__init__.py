"""The `gradwire` command. Its modules import the client and the server only once a command runs."""

import io
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from gradwire_service.cli import checkpoints, owners, sessions, tokens
from gradwire_service.cli.backup import backup, restore
from gradwire_service.cli.check import check
from gradwire_service.cli.create import create
from gradwire_service.cli.demo import demo
from gradwire_service.cli.history import history
from gradwire_service.cli.serve import serve
from gradwire_service.cli.text import printable
from gradwire_service.cli.watch import watch

app = typer.Typer(
    name="gradwire",
    help="An optimizer as a service: POST gradients, get parameter deltas.",
    epilog="Exit codes: 0 done, 1 failed, 2 wrong usage, 3 no such session, 4 conflict, "
    "5 not authorized, 6 service unavailable, 130 interrupted.",
    no_args_is_help=True,
    rich_markup_mode="markdown",
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_COMMANDS: dict[str, dict[str, Callable[..., None]]] = {
    "Service": {"serve": serve, "demo": demo, "check": check, "backup": backup, "restore": restore},
    "Sessions": {
        "create": create,
        "list": sessions.list_,
        "show": sessions.show,
        "watch": watch,
        "history": history,
        "fork": sessions.fork,
        "export": checkpoints.export,
        "import": checkpoints.import_,
        "delete": sessions.delete,
        "reassign": owners.reassign,
    },
}
for panel, commands in _COMMANDS.items():
    for name, command in commands.items():
        app.command(name, rich_help_panel=panel)(command)
app.add_typer(tokens.app, name="token", rich_help_panel="Sessions")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib import metadata  # Quicker than importing the client, and NumPy with it.

        print("gradwire", metadata.version("gradwire"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # On Windows, a pipe cannot encode every name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="gradwire")
    except Exception as error:
        message, code = _explain(error)
        print(f"gradwire: {printable(message)}", file=sys.stderr)
        sys.exit(code)


def _explain(error: Exception) -> tuple[str, int]:
    """The message and exit code for a failure that the user can fix. A bug is raised again."""
    from gradwire import Conflict, Forbidden, GradwireError, NotFound, Unauthorized, Unavailable

    if isinstance(error, GradwireError):
        # By class, not status: another server's 404 does not say that the session is missing.
        codes = {NotFound: 3, Conflict: 4, Unauthorized: 5, Forbidden: 5, Unavailable: 6}
        return error.detail, next((c for kind, c in codes.items() if isinstance(error, kind)), 1)
    if isinstance(error, OSError):
        cause = error.strerror or str(error)
        return (f"{error.filename}: {cause}." if error.filename else f"{cause}."), 1
    raise error

"""The `gradwire` command. Its modules import the client and the server only once a command runs."""

import io
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from gradwire_service.cli import checkpoints, failures, sessions
from gradwire_service.cli.demo import demo
from gradwire_service.cli.serve import serve
from gradwire_service.cli.watch import watch

app = typer.Typer(
    name="gradwire",
    help="An optimizer as a service: POST gradients, get parameter deltas.",
    epilog=failures.EXIT_CODES_HELP,
    no_args_is_help=True,
    rich_markup_mode="markdown",
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_COMMANDS: dict[str, dict[str, Callable[..., None]]] = {
    "Service": {"serve": serve, "demo": demo},
    "Sessions": {
        "list": sessions.list_,
        "show": sessions.show,
        "watch": watch,
        "history": sessions.history,
        "fork": sessions.fork,
        "export": checkpoints.export,
        "import": checkpoints.import_,
        "delete": sessions.delete,
    },
}
for panel, commands in _COMMANDS.items():
    for name, command in commands.items():
        app.command(name, rich_help_panel=panel)(command)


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
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe on Windows cannot hold every name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="gradwire")
    except Exception as error:
        sys.exit(failures.report(error))

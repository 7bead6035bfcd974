"""The `gradwire` command. Its modules import the client and the server only once a command runs."""

import sys
from typing import Annotated

import typer

from gradwire_service.cli import failures
from gradwire_service.cli.serve import serve

app = typer.Typer(
    name="gradwire",
    help="An optimizer as a service: POST gradients, get parameter deltas.",
    epilog=failures.EXIT_CODES_HELP,
    no_args_is_help=True,
    rich_markup_mode="markdown",
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(serve)


def _print_version(asked: bool) -> None:
    if asked:
        from gradwire import __version__

        print(f"gradwire {__version__}")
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
    try:
        app(prog_name="gradwire")
    except Exception as error:
        sys.exit(failures.report(error))

"""The service for any ASGI server: `uvicorn --factory gradwire_service.asgi:create_app`."""

from typing import cast

import typer

from gradwire.protocol.errors import Invalid
from gradwire_service.api import app
from gradwire_service.cli.serve import read_config, serve


def create_app() -> app.App:
    """Reads the GRADWIRE_* variables by parsing `gradwire serve` with no flags."""
    parser = typer.Typer(add_completion=False)
    parser.command()(serve)
    try:
        context = typer.main.get_command(parser).make_context("serve", [])
        return app.create_app(read_config(cast(typer.Context, context)))
    except typer.BadParameter as error:
        raise Invalid(error.format_message()) from None

"""`gradwire demo`: a small model, trained end to end with nothing else installed."""

import signal
import sys
from contextlib import ExitStack, suppress
from typing import Annotated

import typer

from gradwire_service.cli.options import Token, connect


def demo(
    optimizers: Annotated[
        list[str] | None,
        typer.Option(
            "--optimizer",
            "-o",
            metavar="NAME",
            help="The optimizer. Repeat it to compare several.",
            show_default="adamw",
        ),
    ] = None,
    lr: Annotated[float, typer.Option(metavar="RATE", help="The peak learning rate.")] = 0.01,
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="Steps to train for.")] = 1500,
    wait: Annotated[
        bool | None,
        typer.Option(
            "--wait/--no-wait",
            help="Keep the demo's own service up until Ctrl-C, for its dashboard.",
            show_default="on a terminal",
        ),
    ] = None,
    url: Annotated[
        str | None,
        typer.Option(
            "--url",
            envvar="GRADWIRE_URL",
            metavar="URL",
            help="A service to use. Without one, the demo starts its own.",
            rich_help_panel="Connection",
        ),
    ] = None,
    token: Token = None,
) -> None:
    """Train a small network through the service, and point to the dashboard."""
    from gradwire_service.cli.demo.training import train
    from gradwire_service.cli.temporary_service import temporary_service

    server = None
    with ExitStack() as stack:
        if not url:
            # Turn SIGTERM into an exception, so that leaving this block stops the service too.
            signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            print("Starting a temporary service...", flush=True)
            url, server = stack.enter_context(temporary_service())
        train(stack.enter_context(connect(url, token)), optimizers or ["adamw"], lr, steps)
        if server and (sys.stdout.isatty() if wait is None else wait):
            with suppress(KeyboardInterrupt):
                print("The dashboard stays up until you press Ctrl-C.", flush=True)
                server.wait()
        elif server:
            print("The temporary service stops now. Add --wait to look at its dashboard.")

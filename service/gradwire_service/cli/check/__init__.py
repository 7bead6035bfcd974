"""`gradwire check`: tries a plug-in's classes on a temporary service, for their author."""

import signal
import sys
from typing import Annotated

import typer

from gradwire_service.cli.options import parse_settings
from gradwire_service.cli.text import printable


def check(
    plugin: Annotated[
        str, typer.Argument(metavar="PLUGIN", help="A module, file or folder, as for `--plugin`.")
    ],
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME]...", help="What to check in it.", show_default="all"),
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A setting, such as optimizer.lr=0.1."),
    ] = None,
    steps: Annotated[int, typer.Option(min=2, metavar="N", help="Steps in each run.")] = 60,
) -> None:
    """Check that a plug-in gives the same bits twice, after a kill and from a checkpoint."""
    from gradwire_service.cli.check.trials import run_trials, trials_of

    settings = parse_settings(assignments or [], reserved=("params", "dtype"))
    # Turn SIGTERM into an exception, so that the temporary service stops too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    trials = trials_of(plugin, names or [], settings, steps)
    run_trials(plugin, trials)
    for trial in trials:
        verdict = "FAILED" if trial.fault else "ok"
        print(printable(f"{verdict:6} {trial.title}: {trial.fault or trial.progress}"))
    if any(trial.fault for trial in trials):
        raise typer.Exit(1)

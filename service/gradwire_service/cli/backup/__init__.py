"""`gradwire backup` and `gradwire restore`, which move every session through one zip file."""

from typing import Annotated

import typer

from gradwire_service.cli.options import AsJson, Token, Url, print_json

Patience = Annotated[
    float,
    typer.Option(
        "--patience",
        metavar="SECONDS",
        min=0,
        help="For how long a request that fails is sent again.",
        rich_help_panel="Connection",
    ),
]


def backup(
    path: Annotated[
        str,
        typer.Argument(
            metavar="PATH",
            help="The file to write, or a folder for a dated one; `-` is standard output.",
        ),
    ],
    own: Annotated[
        bool, typer.Option("--own", help="Take only your own sessions. This needs no admin.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", "-f", help="Replace the file, once the new one is complete.")
    ] = False,
    as_json: AsJson = False,
    url: Url = None,
    token: Token = None,
    patience: Patience = 30,
) -> None:
    """Save every session of a running service in one file, and print its path.

    With tokens, this needs an admin's. Training goes on meanwhile. A session that cannot be read is
    named, the others are saved, and the exit code is 1.
    """
    from gradwire_service.cli.backup import destinations, taking
    from gradwire_service.cli.backup.remote import Remote

    if path == destinations.PIPE and as_json:
        raise typer.BadParameter("`-` cannot go with --json.", param_hint="PATH")
    with Remote(url, token, patience) as remote, destinations.opened(path, force) as destination:
        manifest = taking.take(remote, destination, own)
        written = destination.finish(manifest)
    if as_json:
        print_json(taking.document(manifest, written))
    elif path != destinations.PIPE:
        print(written)
    taking.conclude(manifest, written)


def restore(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A backup; `-` is standard input.")],
    only: Annotated[
        list[str] | None,
        typer.Option(
            "--only",
            metavar="NAME[/SESSION]",
            help="Restore just this name's sessions, or one of them. May be repeated.",
        ),
    ] = None,
    move: Annotated[
        list[str] | None,
        typer.Option(
            "--move",
            metavar="OLD=NEW",
            help="Give one name's sessions to another; `-` is no name. May be repeated.",
        ),
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Put existing sessions back to the backup.")
    ] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Only verify the file and list it. Needs no service.")
    ] = False,
    as_json: AsJson = False,
    url: Url = None,
    token: Token = None,
    patience: Patience = 30,
) -> None:
    """Put the sessions of a backup into a running service, and print a line for each.

    Existing sessions are left as they are. If this is interrupted, run it again.
    """
    from gradwire_service.cli.backup import restoring, selection
    from gradwire_service.cli.backup.archive import read_from
    from gradwire_service.cli.backup.remote import Remote
    from gradwire_service.cli.backup.report import Report

    report = Report(as_json)
    with read_from(path) as archive:
        chosen = selection.choose(archive.manifest, only or [], move or [])
        if check:
            restoring.check(archive, chosen, report)
        else:
            with Remote(url, token, patience) as remote:
                restoring.restore(remote, archive, chosen, replace, report)
    report.conclude()

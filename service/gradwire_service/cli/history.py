"""`gradwire history`: the curves of sessions, as files for other programs."""

import importlib.util
import json
import sys
from collections.abc import Iterable, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from gradwire.transport.files import write_whole
from gradwire_service.cli.options import Owner, SessionIds, Token, Url, connect
from gradwire_service.cli.text import printable
from gradwire_service.exports import csv_table, json_lines
from gradwire_service.exports.runs import Run


class Format(StrEnum):
    CSV = "csv"
    JSONL = "jsonl"
    JSON = "json"
    TENSORBOARD = "tensorboard"


_BY_EXTENSION = {
    ".csv": Format.CSV,
    ".jsonl": Format.JSONL,
    ".ndjson": Format.JSONL,
    ".json": Format.JSON,
}


def history(
    ids: SessionIds,
    format: Annotated[
        Format | None,
        typer.Option(
            "--format", case_sensitive=False, help="By default --out's extension, or else csv."
        ),
    ] = None,
    out: Annotated[
        str | None,
        typer.Option(
            "--out",
            "-o",
            metavar="PATH",
            help="The file to write or replace. For TensorBoard, the folder of runs.",
            show_default="standard output",
        ),
    ] = None,
    first: Annotated[
        int | None, typer.Option(min=0, metavar="STEP", help="Leave out earlier steps.")
    ] = None,
    last: Annotated[
        int | None, typer.Option(min=0, metavar="STEP", help="Leave out later steps.")
    ] = None,
    points: Annotated[
        int | None,
        typer.Option(
            min=2,
            max=1_000_000,
            metavar="N",
            help="Summarize each curve in about this many points.",
            show_default="every kept step",
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Short for `--format json`.")] = False,
    owner: Owner = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """Write loss, metrics, rate and norms by step, as CSV, JSON lines or TensorBoard events.

    If one of the sessions does not exist, nothing is written.
    """
    if as_json and format not in (None, Format.JSON):
        raise typer.BadParameter(f"It cannot go with --format {format}.", param_hint="--json")
    if first is not None and last is not None and first > last:
        raise typer.BadParameter(f"{first} is after --last, {last}.", param_hint="--first")
    path = None if out in (None, "-") else Path(out).expanduser()
    format = Format.JSON if as_json else format or _format_of(path)
    _check_destination(path, format)
    with connect(url, token, owner) as client:
        sessions = [client.session(id) for id in dict.fromkeys(ids)]
        runs = [
            Run(each.id, each.settings.get("tags"), each.history(first, last, points))
            for each in sessions
        ]
    if path is None:
        sys.stdout.buffer.writelines(_encode(runs, format, is_file=False))
        sys.stdout.flush()  # Here, Typer handles a closed pipe. At exit, Python prints an error.
    elif format is Format.TENSORBOARD:
        _write_events(runs, path)
    else:
        _write_whole(path, _encode(runs, format, is_file=True))
        print(printable(str(path)))


def _format_of(path: Path | None) -> Format:
    if path is None:
        return Format.CSV
    if format := _BY_EXTENSION.get(path.suffix.lower()):
        return format
    raise typer.BadParameter(
        f"{str(path)!r} does not end in .csv, .jsonl or .json, so give --format too.",
        param_hint="--out",
    )


def _check_destination(path: Path | None, format: Format) -> None:
    """Refuse before the download, which may be long."""
    from gradwire import Invalid

    if format is not Format.TENSORBOARD:
        if path and path.exists() and not path.is_file():  # A file would replace a device.
            raise Invalid(f"{path} is not a regular file. Name one, or leave --out out.")
    elif path is None:
        raise typer.BadParameter("TensorBoard reads a folder: name one.", param_hint="--out")
    elif not all(map(importlib.util.find_spec, ("tensorboard", "google_crc32c"))):
        raise Invalid(
            "TensorBoard's format needs Gradwire's tensorboard extra. "
            "Run: pip install tensorboard google-crc32c"
        )


def _encode(runs: Sequence[Run], format: Format, is_file: bool) -> Iterable[bytes]:
    if format is Format.CSV:
        return csv_table.encode(runs, for_excel=is_file)
    if format is Format.JSONL:
        return json_lines.encode(runs)
    labelled = [{**point, "session": run.id} for run in runs for point in run.points]
    text = json.dumps(labelled if len(runs) > 1 else runs[0].points, indent=2)
    return [text.encode(), b"\n"]


def _write_events(runs: Sequence[Run], folder: Path) -> None:
    from gradwire_service.exports import tensorboard_events

    for run in runs:
        (folder / run.id).mkdir(parents=True, exist_ok=True)
        _write_whole(folder / run.id / tensorboard_events.FILE_NAME, tensorboard_events.encode(run))
        print(printable(str(folder / run.id)))


def _write_whole(path: Path, pieces: Iterable[bytes]) -> None:
    try:
        write_whole(path.resolve(), pieces)
    except OSError as error:
        error.filename = path  # Report the user's path, and not the draft's.
        raise

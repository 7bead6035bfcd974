"""The command that makes a session from a model's weights."""

import io
import re
import sys
from pathlib import Path
from typing import Annotated, BinaryIO

import typer

from gradwire_service.cli import tags
from gradwire_service.cli.options import (
    AsJson,
    Owner,
    Shards,
    Token,
    Url,
    connect,
    parse_settings,
    print_json,
)
from gradwire_service.cli.text import printable

_IN_A_FOLDER = (
    "model.safetensors",
    "adapter_model.safetensors",
    "diffusion_pytorch_model.safetensors",
    # These cannot be used, but each has a message that says what to do.
    "model.safetensors.index.json",
    "pytorch_model.bin",
)
_SHARD = re.compile(r"-[0-9]+-of-0*([2-9]|[1-9][0-9]+)\.safetensors$")
_MOST_NAMED = 5


def create(
    id: Annotated[str, typer.Argument(metavar="SESSION", help="The id to give it.")],
    source: Annotated[
        str,
        typer.Option(
            "--from",
            metavar="FILE",
            help="A safetensors file, or a model's folder; `-` is standard input.",
        ),
    ],
    optimizer: Annotated[
        str | None,
        typer.Option("--optimizer", "-o", metavar="NAME", help="A name, or JSON with options."),
    ] = None,
    lr: Annotated[float | None, typer.Option("--lr", help="The learning rate.")] = None,
    dtype: Annotated[
        str | None,
        typer.Option(
            "--dtype", metavar="TYPE", help="By default float32, or float64 if the file has any."
        ),
    ] = None,
    shards: Shards = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option("--exclude", metavar="PATTERN", help="Tensors to leave out. May be repeated."),
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            "-s",
            metavar="KEY=VALUE",
            help="Any other setting, such as `clip.norm=1`. The value is JSON or a bare word. "
            "May be repeated.",
        ),
    ] = None,
    typed_tags: tags.TagOptions = None,
    as_json: AsJson = False,
    owner: Owner = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """Make a session from a model's weights, and print its id.

    Tensors of integers or booleans are left out. If the session exists with the same shapes and
    settings, it stays as it is.
    """
    flags = {"optimizer": optimizer, "optimizer.lr": lr, "dtype": dtype, "shards": shards}
    given = [f"{key}={value}" for key, value in flags.items() if value is not None]
    settings = parse_settings([*given, *(assignments or [])], reserved={"file", "exclude"})
    if typed_tags:
        settings["tags"] = tags.with_typed(settings.get("tags"), typed_tags)
    with _open(source) as file, connect(url, token, owner) as client:
        names = _tensor_names(file)
        session = client.create_from(file, id=id, exclude=exclude or (), **settings)
    if session.joined:
        _note(f"The session {id} exists, and keeps its own weights.")
    if left_out := [name for name in names if name not in session.layout.index]:
        more = len(left_out) - _MOST_NAMED
        _note(f"Left out: {', '.join(left_out[:_MOST_NAMED])}" + f" and {more} more" * (more > 0))
    if shard := _SHARD.search(source):
        _note(f"This file is one of {shard[1]} shards, so the session has only part of the model.")
    if as_json:
        print_json(session.settings)
    else:
        print(session.id)


def _open(source: str) -> BinaryIO:
    from gradwire import Invalid

    if source == "-":
        return io.BytesIO(sys.stdin.buffer.read())
    path = Path(source)
    if path.is_dir():
        found = [path / name for name in _IN_A_FOLDER if (path / name).exists()]
        if not found:
            raise Invalid(f"The folder {source} has no {_IN_A_FOLDER[0]}. Name the file itself.")
        path = found[0]
    return path.open("rb") if path.is_file() else io.BytesIO(path.read_bytes())


def _tensor_names(file: BinaryIO) -> list[str]:
    """Reading the header here also refuses another kind of file before it is uploaded."""
    from gradwire.protocol import safetensors

    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    header = safetensors.read_header(file.read(safetensors.checked_header_size(file.read(8), size)))
    file.seek(0)
    return header.columns.names


def _note(text: str) -> None:
    print(printable(text), file=sys.stderr)

"""Histories as CSV, with a row for each point."""

import codecs
import json
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from gradwire_service.exports.runs import Run, columns
from gradwire_service.exports.spreadsheet_text import text_cell

_ROWS_IN_A_PIECE = 1000


def encode(runs: Sequence[Run], *, for_excel: bool) -> Iterator[bytes]:
    """The file in pieces, as UTF-8.

    Excel reads UTF-8 only after a byte order mark, which many programs take for part of the first
    column's name. So there is one only `for_excel`, and only if the file is not all ASCII.
    """
    names = columns(runs)
    header = ",".join(map(text_cell, names)) + "\n"
    labels = [{key: _label_cell(label) for key, label in run.labels().items()} for run in runs]
    texts = [header, *(cell for cells in labels for cell in cells.values())]
    if for_excel and not all(map(str.isascii, texts)):
        yield codecs.BOM_UTF8
    yield header.encode()
    for run, cells in zip(runs, labels, strict=True):
        lines = _lines(run, {name: cells.get(name, "") for name in names})
        while piece := "".join(islice(lines, _ROWS_IN_A_PIECE)):
            yield piece.encode()


def _lines(run: Run, blank: dict[str, str]) -> Iterator[str]:
    """`blank` has every column in order, with the run's labels filled in."""
    for row in run.rows():
        yield ",".join(map(str, (blank | row).values())) + "\n"


def _label_cell(label: Any) -> str:
    if isinstance(label, str):
        return text_cell(label)
    written = json.dumps(label, ensure_ascii=False)
    return text_cell(written) if isinstance(label, list) else written

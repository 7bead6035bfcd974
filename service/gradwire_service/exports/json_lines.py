"""Histories as JSON lines, with the columns of the CSV as keys, and all text as it was written."""

from collections.abc import Iterator, Sequence

import msgspec

from gradwire_service.exports.runs import FIRST_COLUMNS, Run


def encode(runs: Sequence[Run]) -> Iterator[bytes]:
    for run in runs:
        blank = dict.fromkeys(FIRST_COLUMNS) | run.labels()
        for row in run.rows():
            yield msgspec.json.encode(blank | row) + b"\n"

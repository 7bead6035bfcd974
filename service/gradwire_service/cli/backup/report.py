"""What a restore says of each session, and the exit code that follows from all of it."""

import sys
from typing import Any, Literal

from gradwire.protocol.errors import Conflict, GradwireError, StoreFull
from gradwire_service.cli.backup.manifest import Place
from gradwire_service.cli.options import print_json
from gradwire_service.cli.text import printable

Success = Literal["whole", "restored", "replaced", "already there"]
Failure = Literal["exists", "no room", "failed", "not in the backup"]

_ERRORS: dict[str, type[GradwireError]] = {"exists": Conflict, "no room": StoreFull}


class Report:
    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._rows: list[dict[str, Any]] = []
        self._failures: list[Failure] = []

    def succeeded(self, place: Place, result: Success, step: int) -> None:
        self._rows.append({"owner": place.owner, "id": place.id, "result": result, "step": step})
        if not self._as_json:
            print(f"{place}: {result}, at step {step}", flush=True)

    def failed(self, place: Place, result: Failure, cause: str) -> None:
        self._rows.append({"owner": place.owner, "id": place.id, "result": result, "cause": cause})
        self._failures.append(result)
        note(f"{place}: {result}. {cause}")

    def conclude(self) -> None:
        if self._as_json:
            print_json(self._rows)
        if not self._rows:
            note("The backup has no sessions.")
        if failures := self._failures:
            kind = _ERRORS.get(failures[0]) if len(set(failures)) == 1 else None
            raise (kind or GradwireError)(
                f"{len(failures):,} of {counted(len(self._rows), 'session')} could not be restored."
            )


def note(message: str) -> None:
    print(f"gradwire: {printable(message)}", file=sys.stderr, flush=True)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"

"""JSON as people and their tools save it, and a plain message where it is not JSON."""

import json
import re
from typing import Any

import jiter

from gradwire.protocol.errors import Refused
from gradwire.protocol.media import CURL_HINT

BINARY_HINT = f"For a binary body, set Content-Type. {CURL_HINT}"
_LINE_AND_COLUMN = re.compile(r"at line ([1-9][0-9]*) column ([0-9]+)$")
_IS_TEXT = re.compile(rb"[ -~\s]*").fullmatch


def loads(data: bytes, what: str) -> Any:
    try:
        if (encoding := json.detect_encoding(data)) != "utf-8":
            data = data.decode(encoding).encode()
        return jiter.from_json(data, catch_duplicate_keys=True, cache_mode="none")
    except ValueError as error:
        cause = str(error)[:200]
        raise Refused(
            f"{what} is not valid JSON: {cause}{_place(data, cause)}.{_hint(data, cause)}"
        ) from None


def read_object(data: bytes) -> dict[str, Any]:
    document = loads(data, "The body") if data.strip() else {}
    if isinstance(document, dict):
        return document
    hint = " It looks like JSON that was encoded twice." if isinstance(document, str) else ""
    raise Refused(f"The body must be a JSON object, in braces.{hint}")


def _place(data: bytes, cause: str) -> str:
    """The text around the fault, as a body is often one long line."""
    if not (found := _LINE_AND_COLUMN.search(cause)):
        return ""
    line, column = data.split(b"\n", int(found[1]))[: int(found[1])][-1], int(found[2])
    return f", near {line[max(0, column - 12) : column + 20].decode(errors='replace')!a}"


def _hint(data: bytes, cause: str) -> str:
    start = data[:200].lstrip()
    if "recursion" in cause:
        return " It may be nested 200 deep at most."
    if start.startswith(b"'"):
        return " It starts with a single quote, which Windows's cmd passes on: use double quotes."
    if any(quote.encode() in start for quote in "“”"):
        return " It has curly quotes: use straight ones."
    if start.startswith(b"{") and "key must be a string" in cause:
        return " Keys need double quotes, which a shell may have removed."
    if start.startswith((b"{", b"[")):
        return " Save the text as UTF-8." if "unicode" in cause else ""
    if not _IS_TEXT(start):
        return f" {BINARY_HINT}"
    return " To send a file with curl, write @ before its name." * start.endswith(b".json")

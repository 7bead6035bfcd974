"""Whose sessions a request is about. Under /owners/{name}/, an admin reaches any name's."""

import re

from starlette.types import Scope

from gradwire.protocol.errors import Forbidden, Invalid, quoted
from gradwire_service.api.caller import Caller
from gradwire_service.api.names import NAME_PATTERN, NO_NAME

_PREFIX = "/owners/"
_NAME = re.compile(f"{NAME_PATTERN}|{NO_NAME}").fullmatch


def take_prefix(scope: Scope) -> str | None:
    """The name in the path's prefix, if it has one. The routes see the path without it."""
    if not scope["path"].startswith(_PREFIX):
        return None
    name, slash, rest = scope["path"].removeprefix(_PREFIX).partition("/")
    if not slash:  # The dashboard finds its files from its own address.
        raise Invalid(f"Put a slash after the name, as in {_PREFIX}vision/.")
    if not _NAME(name):
        raise Invalid(f"{quoted(name)} is not a name. For sessions of no name, write {NO_NAME}.")
    scope["path"] = slash + rest
    return "" if name == NO_NAME else name


def owner_for(caller: Caller, asked: str | None, path: str) -> str:
    """Only what is under /v1 has an owner, so the dashboard's files load under any prefix."""
    if asked is None or not path.startswith("/v1/"):
        return caller.name
    if asked != caller.name and not caller.is_admin:
        raise Forbidden(
            "Only an admin's token reaches the sessions of another name, or of none. "
            f"Leave {_PREFIX}{asked or NO_NAME} out of the URL."
        )
    return asked

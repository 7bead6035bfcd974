"""The names that may call a service, with their secrets and quotas, and how they are written."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pydantic import ByteSize, TypeAdapter

from gradwire.protocol.errors import Invalid, quoted, suggestion
from gradwire_service.sessions import Quota, Quotas

NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}"
NO_NAME = "-"
"""In URLs and replies, the owner of the sessions that were made without tokens."""

_ENTRY = re.compile(rf"(?:\*|(?P<name>{NAME_PATTERN})\s*:\s*(?P<secret>[!-~]+))(?P<words>\s.*)?")
_WORD = re.compile(r"([\w-]+)\s*=\s*(\S+(?:\s+(?:[kmgtp]i?b?|b)\b)?)|\S+")
_COMMENT = re.compile(r"(^|\s)#.*")
_SHORTEST_SECRET = 10
_FEWEST_DISTINCT = 5
# In quotes, or a variable that nothing expanded: $NAME, ${NAME}, $(NAME), %NAME% or {{name}}.
_PLACEHOLDER = re.compile(r"""(["']).*\1|\$[A-Z_][A-Z0-9_]*|\$[({].*[)}]|%\w+%|\{\{.*\}\}|<.*>""")
_COUNT = re.compile(r"[0-9]{1,18}")
_SIZE = re.compile(r"[0-9]{1,18}(\.[0-9]{1,9})?\s*([kmgtp]i?)?b?")
_BYTES = TypeAdapter(ByteSize)

_Amounts = dict[str, int | None]


class Holder(NamedTuple):
    """Whoever has one secret."""

    name: str
    is_admin: bool = False


@dataclass(frozen=True, repr=False)
class Names:
    """If it is empty, callers are anonymous. It has no `repr`, so that no secret reaches a log."""

    holders: Mapping[str, Holder] = field(default_factory=dict)
    """By secret."""
    quotas: Quotas = field(default_factory=Quotas)

    def __bool__(self) -> bool:
        return bool(self.holders)

    def __contains__(self, name: str) -> bool:
        return name in self.quotas.by_name

    def __str__(self) -> str:
        admins = {holder.name for holder in self.holders.values() if holder.is_admin}
        return ", ".join(name + " (admin)" * (name in admins) for name in self.quotas.by_name)


def unknown_name(name: str, known: Collection[str]) -> Invalid:
    """The refusal to give a session to a name that has no token."""
    return Invalid(
        f"No token has the name {quoted(name)}, so it could not use the session; "
        f"{suggestion(name, known)}"
    )


def read_variable(text: str) -> Names:
    """Empty text is refused: it often means an unset variable."""
    entries = enumerate(filter(None, map(str.strip, re.split(r"[,\n]", text))), 1)
    return _read(
        [(f"Entry {n} of GRADWIRE_TOKENS", entry) for n, entry in entries], "GRADWIRE_TOKENS"
    )


def read_file(path: Path) -> Names:
    try:
        return parse_file(path, path.read_bytes())
    except OSError as error:
        raise Invalid(f"Cannot read the token file {path}: {error.strerror}.") from None


def parse_file(path: Path, contents: bytes) -> Names:
    try:
        text = contents.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise Invalid(f"The token file {path} is not in UTF-8. Save it so.") from None
    entries = [
        (f"Line {number} of {path}", entry.strip())
        for number, line in enumerate(re.split(r"\r\n?|\n", text), 1)
        for entry in _COMMENT.sub("", line).split(",")
    ]
    for place, entry in entries:
        # Not so in the variable, where release 0.1.0 let a secret have a colon.
        if entry.count(":") > 1:
            raise Invalid(
                f"{place} has a second ':'. Put each name:secret on a line of its own, and a "
                "space before admin. A secret in a file cannot have a ':'."
            )
        if (match := _ENTRY.fullmatch(entry)) and {"#", ";"} & set(match["secret"] or ""):
            raise Invalid(
                f"{place} has a '#' or ';' in its secret, which a file does not allow. Put a "
                "space before a comment's '#', and end an entry with a line break alone."
            )
    return _read([each for each in entries if each[1]], f"The token file {path}")


def _read(entries: list[tuple[str, str]], source: str) -> Names:
    """Each entry comes with its place. No message quotes an entry, since any part may be secret."""
    holders: dict[str, Holder] = {}
    amounts: dict[str, _Amounts] = {"*": {}}
    for place, entry in entries:
        if not (match := _ENTRY.fullmatch(entry)):
            raise Invalid(
                f"{place} is not name:secret. A name has letters, digits, '.', '_' and '-'; "
                "a secret has ASCII without spaces or commas."
            )
        name, secret = match["name"] or "*", match["secret"]
        is_admin = _read_words(match["words"] or "", amounts.setdefault(name, {}), place)
        if secret:
            _check_secret(name, secret, place)
            if holders.setdefault(secret, holder := Holder(name, is_admin)) != holder:
                raise Invalid(f"{place} has the secret of another entry.")
        elif is_admin:
            raise Invalid(f"{place} would make every name an admin. Put admin after one secret.")
    if not holders:
        raise Invalid(f"{source} holds no name:secret. Fill it in, or unset it.")
    defaults = amounts.pop("*")
    return Names(holders, Quotas({name: Quota(**defaults | own) for name, own in amounts.items()}))


def _read_words(text: str, amounts: _Amounts, place: str) -> bool:
    """Add the entry's quotas to its name's `amounts`, and return whether it says admin."""
    is_admin = False
    for word in _WORD.finditer(text.lower()):
        quota = (word[1] or "").replace("-", "_")
        if word[0] == "admin":
            is_admin = True
        elif quota not in Quota._fields:
            raise Invalid(
                f"{place} has an unknown word. After name:secret, which has no spaces, an entry "
                f"may have admin, {', '.join(field + '=N' for field in Quota._fields)}."
            )
        elif amounts.setdefault(quota, amount := _read_amount(quota, word[2], place)) != amount:
            raise Invalid(f"{place} gives its name a second, different {quota}.")
    return is_admin


def _read_amount(quota: str, text: str, place: str) -> int | None:
    if text == "none":
        return None
    is_size = quota.endswith("bytes")
    if is_size and _SIZE.fullmatch(text):  # Kubernetes writes 2Gi for 2GiB.
        return int(_BYTES.validate_python(text.removesuffix("b") + "b"))
    if _COUNT.fullmatch(text):
        return int(text)
    form = "a size such as 500MB or 2GiB" if is_size else "a whole number"
    raise Invalid(f"{place} needs {form}, or none, for {quota}.")


def _check_secret(name: str, secret: str, place: str) -> None:
    if _PLACEHOLDER.fullmatch(secret):
        raise Invalid(
            f"{place} has quotes or a placeholder for its secret. Give the secret itself."
        )
    if len(secret) < _SHORTEST_SECRET or len(set(secret)) < _FEWEST_DISTINCT or secret == name:
        raise Invalid(
            f"{place} has a secret that is easy to guess. It needs {_SHORTEST_SECRET} characters, "
            f"{_FEWEST_DISTINCT} of them different, and cannot be its name. "
            "Make one with: openssl rand -hex 24"
        )

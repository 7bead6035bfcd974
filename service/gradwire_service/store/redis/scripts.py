"""The Lua scripts in lua/. Scripts do not roll back, so each checks first and writes last."""

from hashlib import sha1
from importlib.resources import files

from ..stored import FORMAT
from .redis_socket import Command

_sources: dict[object, str] = {}


def _script(*parts: str, when_full: bool = True) -> tuple[str, str]:
    """The start of the command that runs these files as one script.

    `when_full` lets it run when Redis is over its `maxmemory`. Even scripts that only read are
    declared as writing, so that a stale replica refuses them.
    """
    head = f"#!lua{' flags=allow-oom' * when_full}\nlocal FORMAT = {FORMAT}\n"
    folder = files(__package__) / "lua"
    source = head + "".join((folder / f"{part}.lua").read_text("utf-8") for part in parts)
    digest = sha1(source.encode(), usedforsecurity=False).hexdigest()
    _sources[digest] = source
    return "EVALSHA", digest


def with_source(command: Command) -> Command:
    """The same call for a server that does not know the script yet."""
    return "EVAL", _sources[command[1]], *command[2:]


CREATE = _script("session", "removal", "create", when_full=False)
APPEND = _script("session", "append", when_full=False)
READ = _script("session", "read")
HEAD = _script("session", "head")
LATEST = _script("session", "latest")
COMPACT = _script("session", "removal", "compact")
DELETE = _script("session", "removal", "delete")
INSPECT = _script("session", "removal", "inspect")
BASE = _script("session", "base")
SIZE = _script("session", "size")
TRAFFIC = _script("session", "traffic")
RENEW = _script("renew")
DISCARD = _script("discard")
INDEX = _script("accounts", "charges", "index")
PING = _script()

"""What Redis or the network said, as the error that callers get."""

from hiredis import ReplyError
from redis.exceptions import AuthenticationError

from gradwire.protocol.errors import GradwireError, StoreFull, Unavailable

from ..journal import ChunkMissing
from ..stored import newer_format
from . import keys
from .url import RedisUrl

_LOGIN_REFUSED = "refused the login. Check the user name and password in the URL"


def explain(url: RedisUrl, error: BaseException) -> GradwireError | ChunkMissing:
    if isinstance(error, ReplyError):
        return _explain_reply(url, str(error))
    if isinstance(error, AuthenticationError) or isinstance(error.__cause__, AuthenticationError):
        return Unavailable(f"Redis at {url.shown} {_LOGIN_REFUSED}.")
    reason = str(error).rstrip(". ") or f"no answer in {url.timeout:g} s"
    return Unavailable(f"Cannot reach Redis at {url.shown}: {reason}.")


def _explain_reply(url: RedisUrl, reply: str) -> GradwireError | ChunkMissing:
    code, _, rest = reply.partition(" ")
    if code == "NOCHUNK":
        return ChunkMissing(keys.chunk_name(rest))
    if code == "FORMAT":
        return newer_format(int(rest))
    if code == "OOM":
        return StoreFull("Redis is full. Delete sessions, or raise its maxmemory.")
    if code == "MISCONF" and "No space left" in rest:
        return StoreFull("Redis's disk is full. Free some space on it.")
    if code in ("NOAUTH", "WRONGPASS"):
        return Unavailable(f"Redis at {url.shown} {_LOGIN_REFUSED}.")
    # An unknown command's arguments come back in the reply, and those of AUTH are secret.
    said = reply.partition(", with args")[0].rstrip(". ")
    return Unavailable(f"Redis at {url.shown} answered: {said}.")

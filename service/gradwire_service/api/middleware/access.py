"""Who may call: the holders of tokens or, without tokens, programs but not web pages."""

import hashlib
import ipaddress
import re
from collections.abc import Mapping
from functools import lru_cache

from starlette.types import Scope

from gradwire.protocol.errors import Forbidden, Unauthorized, quoted
from gradwire_service.api.caller import ANONYMOUS, Caller
from gradwire_service.api.config import Config
from gradwire_service.api.names import Names
from gradwire_service.sessions import tokens

_HEALTH = ("/healthz", "/readyz")
_PAGES = ("/", "/docs", "/openapi.json", "/favicon.ico")
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+?)\.?)(?::[0-9]+)?")


class Access:
    """Requires a token if any is configured, and otherwise a local caller that is not a web page.

    Health checks are always allowed, and the dashboard's files need no token.
    """

    def __init__(self, config: Config) -> None:
        self.names = config.names
        self._hosts = {"localhost", *(_name_in(host) or host for host in config.allowed_hosts)}
        self._allow_anonymous = config.allow_anonymous
        self._origins = {origin.encode() for origin in config.cors_origins}
        self._last_good_host: bytes | None = None

    @property
    def names(self) -> Names:
        return self._names

    @names.setter
    def names(self, names: Names) -> None:
        # Looking up a digest takes a time that says nothing about the secret.
        self._callers = {_digest(key.encode()): Caller(*who) for key, who in names.holders.items()}
        self._names = names

    def caller(self, scope: Scope, headers: Mapping[bytes, bytes]) -> Caller | tokens.Claim:
        """Raises if the request is not allowed in. A session's token has yet to be checked."""
        if (path := scope["path"]) in _HEALTH:
            return ANONYMOUS
        is_page = path in _PAGES or path.startswith("/assets/")
        if self._callers:
            return ANONYMOUS if is_page else self._bearer(headers.get(b"authorization", b""))
        # The application does not know where its server listens, so it checks each connection.
        if not (self._allow_anonymous or (scope["server"] and is_loopback(scope["server"][0]))):
            raise Forbidden(
                "Without tokens, this service answers only on a loopback address. "
                "Set GRADWIRE_TOKENS=name:secret, or GRADWIRE_ALLOW_ANONYMOUS=true."
            )
        # Only HTTP/1.0 may leave Host out, and no browser does.
        self._check_host(host := headers.get(b"host", b"localhost"))
        origin = headers.get(b"origin")
        if origin is None:
            foreign = (
                headers.get(b"sec-fetch-site") in (b"cross-site", b"same-site") and not is_page
            )
        else:
            foreign = origin not in self._origins and origin.partition(b"://")[2] != host
        if foreign:
            raise Forbidden(
                "Pages of other origins may not call this service. "
                "To let one in, list its origin in GRADWIRE_CORS_ORIGINS."
            )
        return ANONYMOUS

    def _bearer(self, authorization: bytes) -> Caller | tokens.Claim:
        scheme, _, secret = authorization.partition(b" ")
        if scheme.lower() == b"bearer":
            if known := self._callers.get(_digest(secret := secret.strip())):
                return known
            if claim := tokens.read(secret.decode("latin-1")):
                if claim.key.owner and claim.key.owner not in self._names:
                    raise tokens.unknown()  # Whoever removes a name expects its guests to go too.
                return claim
        cause = "This token is not known" if authorization else "This service needs a token"
        raise Unauthorized(f"{cause}. Send 'Authorization: Bearer <secret>', without its name.")

    def _check_host(self, host: bytes) -> None:
        """Stops DNS rebinding, in which a web page points its own host name at this machine."""
        if host == self._last_good_host:
            return
        name = _name_in(host.decode("latin-1"))
        try:
            address = ipaddress.ip_address(name or "")
        except ValueError:
            allowed = name in self._hosts
        else:
            allowed = address.is_loopback or self._allow_anonymous or name in self._hosts
        if not allowed:
            raise Forbidden(
                f"This service does not answer to the Host {quoted(host.decode('latin-1'))}. "
                "Add the name to --allowed-hosts, or set GRADWIRE_TOKENS."
            )
        self._last_good_host = host


@lru_cache(maxsize=16)
def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
    except ValueError:  # The path of a Unix socket, to which a proxy may bring any caller.
        return False


def _name_in(host: str) -> str | None:
    match = _HOST.fullmatch(host.strip().lower())
    return (match[1] or match[2]) if match else None


def _digest(secret: bytes) -> bytes:
    return hashlib.sha256(secret).digest()

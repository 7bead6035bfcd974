"""Redis URLs: redis-py's form for one server, extended to Sentinel and Cluster."""

import ssl
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import SplitResult, parse_qs, unquote, urlsplit

from redis.asyncio import Connection, SSLConnection, UnixDomainSocketConnection

from gradwire.protocol.errors import GradwireError

Address = tuple[str, int]
"""A host and port, or the path of a Unix socket and 0."""

_SCHEMES = ["redis", "rediss", "unix"]
_SCHEMES += ["redis+sentinel", "rediss+sentinel", "redis+cluster", "rediss+cluster"]
_LOGIN_OPTIONS = ["username", "password", "sentinel_username", "sentinel_password"]
_TLS_OPTIONS = ["ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_check_hostname"]
_OPTIONS = ["db", "socket_timeout", "maxmemory", "maxmemory_policy", *_LOGIN_OPTIONS, *_TLS_OPTIONS]
_PARSERS: dict[str, Callable[[str], object]] = {
    "db": int,
    "socket_timeout": float,
    "maxmemory": int,
    "ssl_check_hostname": lambda text: text.lower() not in ("0", "f", "false", "n", "no", "off"),
}
_SKIPPED_CHECK = ssl.VERIFY_X509_STRICT
"""Python 3.13 turns this on. It refuses the certificates of some managed servers, such as those
with no Authority Key Identifier, which Redis's own clients accept."""


@dataclass(frozen=True)
class RedisUrl:
    shown: str
    """The URL for messages: without user, password or options."""
    kind: str
    """'sentinel', 'cluster', or empty for one server."""
    tls: bool
    addresses: list[Address]
    service: str
    """The name under which the sentinels know the primary."""
    options: dict[str, Any] = field(repr=False)
    ssl_context: ssl.SSLContext | None = None

    @property
    def db(self) -> int:
        return int(self.options.get("db", 0))

    @property
    def timeout(self) -> float:
        return float(self.options.get("socket_timeout", 5))

    def settings(self, prefix: str = "") -> dict[str, Any]:
        """Arguments for redis-py. With the prefix 'sentinel_', the login is the sentinels' own."""
        lenient = {"ssl_exclude_verify_flags": [_SKIPPED_CHECK]} if self.tls else {}
        return {
            **lenient,
            "username": self.options.get(prefix + "username"),
            "password": self.options.get(prefix + "password"),
            "socket_timeout": self.timeout,
            "socket_connect_timeout": self.timeout,
            "protocol": 2,
            **{name: self.options[name] for name in _TLS_OPTIONS if name in self.options},
        }

    def connection_to(self, address: Address) -> Connection | UnixDomainSocketConnection:
        """A connection of redis-py's, for where speed does not matter. It opens at first use."""
        host, port = address
        if not port:
            return UnixDomainSocketConnection(path=host, **self.settings())
        return (SSLConnection if self.tls else Connection)(host=host, port=port, **self.settings())


def parse(url: str) -> RedisUrl:
    """No message here quotes the URL: in a mistyped one, any part may be the password."""
    try:
        return _parse(urlsplit(url.strip()))
    except ValueError:
        raise _bad("has a host, port, database or option value that cannot be read") from None


def _parse(parts: SplitResult) -> RedisUrl:
    if parts.scheme not in _SCHEMES:
        raise _bad(f"must start with one of {', '.join(s + '://' for s in _SCHEMES)}")
    if parts.scheme != "unix" and "@" in parts.path + parts.query + parts.fragment:
        raise _bad("has a stray '@'; percent-encode any / ? # or @ in a password")
    scheme, _, kind = parts.scheme.partition("+")
    hosts = parts.netloc.rpartition("@")[2]
    service, path = "", parts.path
    if kind == "sentinel":
        service, _, path = path.strip("/").partition("/")
        if not service:
            raise _bad("must name the service, as in redis+sentinel://host:26379/mymaster")
    if scheme == "unix":
        addresses, db = [(unquote(path), 0)], 0
    else:
        port = 26379 if kind == "sentinel" else 6379
        addresses = [_address(host, port) for host in hosts.split(",")]
        db = int(path.strip("/") or 0)
    options = {"db": db, **_options(parts)}
    shown = f"{parts.scheme}://{hosts}{parts.path}"
    return _checked(RedisUrl(shown, kind, scheme == "rediss", addresses, unquote(service), options))


def _options(parts: SplitResult) -> dict[str, Any]:
    query = {
        name: _PARSERS.get(name, str)(texts[0]) for name, texts in parse_qs(parts.query).items()
    }
    login = {"username": parts.username, "password": parts.password}
    return query | {name: unquote(text) for name, text in login.items() if text}


def _address(host: str, default_port: int) -> Address:
    parts = urlsplit("//" + host)
    return parts.hostname or "localhost", parts.port or default_port


def _checked(url: RedisUrl) -> RedisUrl:
    if url.options.keys() - _OPTIONS:
        raise _bad(f"has an unknown option; use {', '.join(_OPTIONS)}")
    if url.options.keys() & _TLS_OPTIONS and not url.tls:
        raise _bad("has TLS options, so it must start with rediss")
    if len(url.addresses) > 1 and not url.kind:
        raise _bad("names several hosts, so it must start with redis+sentinel or redis+cluster")
    if url.db and url.kind == "cluster":
        raise _bad("names a database, and a Cluster has only database 0")
    if url.options.get("maxmemory", 0) < 0:
        raise _bad("needs a maxmemory in bytes, from 0")
    if not url.timeout > 0:
        raise _bad("needs a socket_timeout above 0")
    return replace(url, ssl_context=_ssl_context(url.options)) if url.tls else url


def _ssl_context(options: dict[str, Any]) -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.check_hostname = options.get("ssl_check_hostname", True)
    context.verify_flags &= ~_SKIPPED_CHECK
    try:
        if "ssl_certfile" in options or "ssl_keyfile" in options:
            context.load_cert_chain(options.get("ssl_certfile", ""), options.get("ssl_keyfile"))
        if "ssl_ca_certs" in options:
            context.load_verify_locations(options["ssl_ca_certs"])
    except OSError as error:
        raise _bad(
            f"has an ssl_ca_certs, ssl_certfile or ssl_keyfile that fails: {error}"
        ) from None
    return context


def _bad(fault: str) -> GradwireError:
    return GradwireError(f"The Redis URL {fault}.")

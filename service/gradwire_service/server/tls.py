"""TLS with a certificate that can be replaced while the service listens."""

import os
import re
import ssl
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from gradwire.protocol.errors import Invalid

_REFUSAL = "Cannot use the TLS certificate and key"
_MISMATCHES = ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED")
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")
_HAS_EXPIRED = 10  # OpenSSL's X509_V_ERR_CERT_HAS_EXPIRED.


class ReplaceableContext(ssl.SSLContext):
    """Starts each new connection with `current`. Open connections keep the context they have.

    Loading into a context in use would not do: a bad key leaves it with no usable certificate.
    """

    current: ssl.SSLContext

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        return self.current.wrap_bio(*arguments, **options)


def context_from(certificate: bytes, key: bytes | None = None) -> ssl.SSLContext:
    """Takes the PEM files' contents. With no `key`, the certificate's file holds it."""
    key = certificate if key is None else key
    for pem, label in ((certificate, "CERTIFICATE"), (key, "PRIVATE KEY")):
        if f"{label}-----".encode() not in pem:
            raise Invalid(f"{_REFUSAL}: there is no {label.lower()} in PEM form.")
        if pem.count(b"-----BEGIN") != pem.count(b"-----END"):
            raise Invalid(f"{_REFUSAL}: the {label.lower()}'s file is cut short.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        with _as_file(certificate) as certificate_file, _as_file(key) as key_file:
            context.load_cert_chain(certificate_file, key_file, _refuse_passphrase)
    except OSError as error:
        if getattr(error, "reason", None) in _MISMATCHES:
            raise Invalid(f"{_REFUSAL}: the key does not match the certificate.") from None
        raise Invalid(f"{_REFUSAL}: {error.strerror}.") from None
    return context


def refuse_expired(certificate: bytes, key: bytes | None = None) -> None:
    """`ssl` checks dates only in a handshake, so this has one in memory, trusting the certificate.

    One that is not valid yet passes: that is usually a clock that is a little behind its issuer's.
    """
    server = context_from(certificate, key)
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    client.check_hostname, client.verify_flags = False, ssl.VERIFY_X509_PARTIAL_CHAIN
    if own := _CERTIFICATE.search(certificate):
        client.load_verify_locations(cadata=own[0].decode())
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(down, up), server.wrap_bio(up, down, server_side=True)
    for end in ends * 3:
        try:
            end.do_handshake()
        except ssl.SSLError as error:  # Most say only that it is the other end's turn.
            if getattr(error, "verify_code", None) == _HAS_EXPIRED:
                raise Invalid("The TLS certificate has expired, so callers refuse it.") from None


def _refuse_passphrase() -> NoReturn:
    """OpenSSL would wait for one at the terminal."""
    raise Invalid(f"{_REFUSAL}: the key has a passphrase. Take it off with: openssl pkey")


@contextmanager
def _as_file(data: bytes) -> Iterator[Path]:
    """`ssl` loads only from a path. Where it can, this keeps the key off the disk."""
    descriptor = None
    if sys.platform == "linux" and Path("/proc/self/fd").is_dir():
        with suppress(AttributeError, OSError):  # Some builds of Python lack it.
            descriptor = os.memfd_create("tls")
    if descriptor is None:
        with tempfile.TemporaryDirectory(prefix="gradwire-tls-") as folder:
            (path := Path(folder, "pem")).write_bytes(data)
            yield path
        return
    with os.fdopen(descriptor, "wb") as file:
        file.write(data)
        file.flush()
        yield Path(f"/proc/self/fd/{descriptor}")

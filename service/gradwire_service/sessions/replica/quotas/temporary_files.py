"""Keeps one name's checkpoints from filling the temporary folder that all names share."""

from collections.abc import Callable

from gradwire.protocol.errors import Overloaded
from gradwire_service.sessions.config.limits import Limits
from gradwire_service.sessions.config.quotas import Quotas, at_quota


class TemporaryFiles:
    """A name's oldest request always goes on, so any checkpoint gets through in its turn."""

    def __init__(self, limits: Limits, quotas: Callable[[], Quotas]) -> None:
        self._limits, self._quotas = limits, quotas
        self._by_name: dict[str, dict[object, int]] = {}

    def take(self, name: str, request: object, nbytes: int) -> None:
        """`nbytes` is all that the request has there. Call `release` even if this raises."""
        held = self._by_name.setdefault(name, {})
        held[request] = nbytes
        if next(iter(held)) is request:
            return
        total, quota = sum(held.values()), self._quotas().of(name).max_stored_bytes
        facts = f"With this one, the checkpoints under way would take {total:,} bytes of disk"
        if quota is not None and total > quota:
            raise at_quota(name, "max_stored_bytes", quota, facts)
        if total > self._limits.max_body_bytes:
            detail = f"{facts}, which is past max_body_bytes. Send it again shortly."
            raise Overloaded(detail, limit="max_body_bytes")

    def release(self, name: str, request: object) -> None:
        del (held := self._by_name[name])[request]
        if not held:
            del self._by_name[name]

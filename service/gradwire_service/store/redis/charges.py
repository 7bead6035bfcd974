"""Charges and holds, beside the index. charges.lua does the work."""

from collections.abc import Sequence

from .. import stored
from ..charges import Charge, Charges, Usage, Verdict
from ..journal import SessionKey
from .index import Index


class RedisCharges(Charges):
    def __init__(self, index: Index) -> None:
        self._run = index.run

    async def usage(self, owner: str) -> Usage:
        return Usage(*await self._run("usage", owner))

    async def hold(
        self,
        key: SessionKey,
        token: str,
        nbytes: int,
        most_sessions: int | None = None,
        most_bytes: int | None = None,
    ) -> Verdict:
        lifetime = int(stored.CLAIM_SECONDS * 1000)
        bounds: list[int | str] = ["" if n is None else n for n in (most_sessions, most_bytes)]
        is_granted, before, more_sessions, more_bytes = await self._run(
            "hold", stored.key_text(key), token, nbytes, lifetime, *bounds
        )
        return Verdict(bool(is_granted), Usage(*before), more_sessions, more_bytes)

    async def release(self, token: str) -> None:
        await self._run("release_hold", token)

    async def put(self, key: SessionKey, charge: Charge, up_to: int) -> None:
        await self._run("charge", stored.key_text(key), " ".join(map(str, charge)), up_to)

    async def read(self, keys: Sequence[SessionKey]) -> list[Charge | None]:
        entries = await self._run("charges", *map(stored.key_text, keys)) if keys else []
        return [_charge_in(entry) if entry else None for entry in entries]

    async def prune(self, owner: str) -> None:
        await self._run("prune_charges", owner)


def _charge_in(entry: bytes) -> Charge:
    nbytes, number, commit = entry.decode().split(" ")
    return Charge(int(nbytes), int(number), commit)

"""The store's own figures. They are the same for every process, so the one that is scraped asks."""

import asyncio
import logging
import time
from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from gradwire.protocol.errors import GradwireError
from gradwire_service.sessions import Replica

logger = logging.getLogger("gradwire")

_PATIENCE_SECONDS = 1
_GAUGES = {
    "store_up": "Whether the store gave its figures within a second.",
    "sessions": "Sessions in the store, of all names.",
    "store_used_bytes": "The bytes in use in the store, over all its nodes.",
    "store_cap_bytes": "The most that the store can hold, if it has a cap.",
}
Readings = dict[str, int | None]


class StoreMetrics(Collector):
    """A figure that is not known is left out, since a stale one or a 0 would mislead."""

    def __init__(self) -> None:
        self._readings: Readings = {}
        self._reading: asyncio.Task[Readings] | None = None
        self._deadline = 0.0

    async def measure(self, replica: Replica) -> None:
        """Scrapes share one reading, so they do not pile up on a store that is silent."""
        if (reading := self._reading) is None or reading.done():
            reading = self._reading = asyncio.create_task(_read(replica))
            self._deadline = time.monotonic() + _PATIENCE_SECONDS
        await asyncio.wait([reading], timeout=max(0, self._deadline - time.monotonic()))
        self._readings = reading.result() if reading.done() else {"store_up": 0}

    def collect(self) -> Iterator[GaugeMetricFamily]:
        for name, about in _GAUGES.items():
            if (value := self._readings.get(name)) is not None:
                yield GaugeMetricFamily(f"gradwire_{name}", about, value)


async def _read(replica: Replica) -> Readings:
    journal = replica.journal
    try:
        sessions, (used, cap) = await journal.count(), await journal.accounts.fullness()
    except GradwireError as error:
        logger.debug("The store was not measured: %s", error)
        return {"store_up": 0}
    return {"store_up": 1, "sessions": sessions, "store_used_bytes": used, "store_cap_bytes": cap}

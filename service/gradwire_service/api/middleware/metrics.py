"""Prometheus metrics. With several processes they are shared through files, and summed."""

import os
from functools import cache
from pathlib import Path

import psutil
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    generate_latest,
    multiprocess,
)

from gradwire.protocol import errors
from gradwire_service.api.call import Call
from gradwire_service.api.middleware.store_metrics import StoreMetrics
from gradwire_service.sessions import Replica

SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30)
_GAUGES = {
    "hot_sessions": "Sessions held in memory.",
    "cache_bytes": "The memory that their tensors take.",
    "journal_bytes": "Their journals' size in the store, since each one's snapshot.",
    "in_flight_bytes": "The memory held by requests under way.",
}


class Metrics:
    """One application's series. No label holds a session's id or an owner's name."""

    def __init__(self) -> None:
        self._own = own = CollectorRegistry()
        self._store = StoreMetrics()
        own.register(self._store)
        phases = Histogram(
            "gradwire_step_seconds",
            "Time in each phase of a step.",
            ["phase"],
            registry=own,
            buckets=_SECONDS,
        )
        replies = Counter("gradwire_replies", "Replies by status.", ["status"], registry=own)
        refusals = Counter("gradwire_refusals", "Problems by their code.", ["code"], registry=own)
        moved = Counter("gradwire_body_bytes", "Bytes of bodies.", ["direction"], registry=own)
        self._phase, self._reply = cache(phases.labels), cache(replies.labels)
        self._refusal = refusals.labels
        self._in, self._out = moved.labels("in"), moved.labels("out")
        # Start each series at 0: Prometheus sees no increase in one that begins at 1.
        for kind in vars(errors).values():
            if isinstance(kind, type) and issubclass(kind, errors.GradwireError):
                refusals.labels(kind.code)
                replies.labels(kind.status)
        self._gauges = [
            Gauge(f"gradwire_{name}", about, registry=own, multiprocess_mode="livesum")
            for name, about in _GAUGES.items()
        ]

    def count(self, call: Call, status: int, bytes_sent: int, problem: str | None) -> None:
        self._reply(status).inc()
        self._in.inc(call.body.bytes_read)
        self._out.inc(bytes_sent)
        for phase, seconds in call.seconds.items():
            self._phase(phase).observe(seconds)
        if problem:
            self._refusal(problem).inc()

    def measure(self, replica: Replica) -> None:
        hot = replica.cache.hot
        journals = sum(session.copy.backlog_bytes for session in hot if session.copy)
        readings = len(hot), sum(hot.values()), journals, replica.in_flight.nbytes
        for gauge, reading in zip(self._gauges, readings, strict=True):
            gauge.set(reading)

    async def exposition(self, replica: Replica) -> bytes:
        await self._store.measure(replica)
        self.measure(replica)
        return self._text()

    def _text(self) -> bytes:
        if not (folder := os.environ.get(SHARED_FOLDER)):
            return generate_latest(self._own)
        for file in Path(folder).glob("gauge_live*.db"):
            if not psutil.pid_exists(pid := int(file.stem.rpartition("_")[2])):
                multiprocess.mark_process_dead(pid)  # type: ignore[no-untyped-call]
        multiprocess.MultiProcessCollector(everyone := CollectorRegistry())  # type: ignore[no-untyped-call]
        everyone.register(self._store)
        return generate_latest(everyone)

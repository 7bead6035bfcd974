"""How much of the service a name uses, beside its quotas."""

from gradwire_service.sessions.machine.views import Document
from gradwire_service.sessions.replica.replica import Replica


async def describe(replica: Replica, name: str) -> Document:
    used, quota = await replica.quota_keeper.usage(name), replica.quotas.of(name)
    return {
        "sessions": used.sessions,
        "max_sessions": quota.max_sessions,
        "stored_bytes": used.nbytes if name else None,
        "max_stored_bytes": quota.max_stored_bytes,
        "in_flight_bytes": replica.in_flight.bytes_of(name),
        "max_in_flight_bytes": replica.in_flight.quota_of(name),
    }

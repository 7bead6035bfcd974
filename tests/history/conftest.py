from tests.service.conftest import create, encoding, replica, second_service
from tests.store.conftest import _started, anyio_backend, servers, store

__all__ = [
    "_started",
    "anyio_backend",
    "create",
    "encoding",
    "replica",
    "second_service",
    "servers",
    "store",
]

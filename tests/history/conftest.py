from tests.service.conftest import create, encoding, replica, second_service
from tests.store.conftest import anyio_backend, servers, store

__all__ = ["anyio_backend", "create", "encoding", "replica", "second_service", "servers", "store"]

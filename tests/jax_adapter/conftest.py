from tests.client.conftest import impatient, proxied, proxy  # noqa: F401 (fixtures)

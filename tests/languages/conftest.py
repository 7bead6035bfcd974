from tests.client.conftest import proxy  # noqa: F401 (a fixture)

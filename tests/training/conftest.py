import pytest


@pytest.fixture
def create(client):
    """`client.create`, for sessions that end with the test."""
    sessions = []

    def create(params, **settings):
        sessions.append(client.create(params, **settings))
        return sessions[-1]

    yield create
    for session in sessions:
        session.delete()

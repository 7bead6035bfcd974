"""One Redis and one service for every test that needs none of its own."""

import os
import signal
import sys

import httpx
import pytest
from hypothesis import HealthCheck, settings

from tests.support.service import Service

# The same examples on every run, however slow the machine.
settings.register_profile(
    "repeatable", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("repeatable")
# A shell's background job ignores Ctrl-C, and so would the programs that tests start and interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Container images often set this, and every process that a test starts would compile the source.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False


@pytest.fixture(scope="session")
def redis():
    from tests.support.redis_servers import RedisServer

    with RedisServer() as server:
        yield server


@pytest.fixture(scope="session")
def service(redis):
    with Service(redis=redis.url, preload=False) as service:  # As a user would start it.
        yield service


@pytest.fixture(scope="session")
def http(service):
    # Long enough for the first step of a rule, which may compile its kernel.
    with httpx.Client(base_url=service.url, trust_env=False, timeout=120) as http:
        yield http


@pytest.fixture(scope="session")
def client(service):
    from gradwire import Client

    with Client(service.url) as client:
        yield client

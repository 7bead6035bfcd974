"""Compose's Redis is full before its host is."""

import httpx
import psutil
import pytest
import redis as redis_py

from tests.install.redis_container import RedisContainer
from tests.support.service import Service

pytestmark = pytest.mark.slow

GIB = 1 << 30
HOST = psutil.virtual_memory().total


def cap_of(container):
    with container, redis_py.Redis("127.0.0.1", container.port) as client:
        return client.info("memory")["maxmemory"]


@pytest.mark.parametrize("name", ["docker-compose.yml", "deploy/docker-compose.yml"])
def test_by_default_it_has_at_most_three_tenths_of_this_host(root, name):
    assert 0 < cap_of(RedisContainer(root, name)) <= 0.3 * HOST


@pytest.mark.parametrize(
    ("file", "limit", "cap"),
    [
        ("memory.max", "max", 0.3 * HOST),
        ("memory.max", GIB, 0.45 * GIB),
        ("memory.max", HOST, 0.3 * HOST),
        ("memory/memory.limit_in_bytes", GIB, 0.45 * GIB),
        ("memory/memory.limit_in_bytes", 2**63 - 4096, 0.3 * HOST),
    ],
)
def test_a_rewrite_fits_in_the_containers_limit(root, file, limit, cap):
    (root / "cgroup" / "memory").mkdir(parents=True)
    (root / "cgroup" / file).write_text(f"{limit}\n")
    script = root / "deploy" / "with-maxmemory.sh"
    script.write_text(script.read_text().replace("/sys/fs/", f"{root}/"))
    assert cap_of(RedisContainer(root)) == pytest.approx(cap, abs=100)


def test_the_command_or_the_configuration_can_set_another_cap(root):
    container = RedisContainer(root)
    container.command += ["--maxmemory", "2gb"]
    assert cap_of(container) == 2 * GIB

    with (root / "deploy" / "redis.conf").open("a") as config:
        config.write("maxmemory 3gb\n")
    assert cap_of(RedisContainer(root)) == 3 * GIB


def test_the_env_file_can_set_another_cap_and_the_service_keeps_within_it(root):
    (root / ".env").write_text("GRADWIRE_REDIS_MAXMEMORY=20mb\n")
    with (
        RedisContainer(root, "deploy/docker-compose.yml") as store,
        Service(redis=f"redis://127.0.0.1:{store.port}") as service,
        httpx.Client(base_url=service.url, trust_env=False, timeout=120) as http,
    ):
        sizes = (1000, 5_000_000)
        replies = [http.post("/v1/sessions", json={"shapes": {"w": [size]}}) for size in sizes]
    assert [reply.status_code for reply in replies] == [201, 507]

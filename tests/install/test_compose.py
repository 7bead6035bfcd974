"""What the compose files promise, read from them by Docker Compose itself."""

import re

import pytest

from tests.install.tools import compose_config
from tests.support.programs import ROOT

pytestmark = pytest.mark.slow

SINGLE, REPLICATED = "docker-compose.yml", "deploy/docker-compose.yml"
FRONT_DOOR = {SINGLE: "gradwire", REPLICATED: "nginx"}


@pytest.fixture(params=[SINGLE, REPLICATED])
def name(request):
    return request.param


def replicas(config):
    found = {name: service for name, service in config["services"].items() if "build" in service}
    assert found
    return found


@pytest.mark.parametrize(("env", "port"), [({}, "8000"), ({"GRADWIRE_PORT": "9000"}, "9000")])
def test_one_port_is_published_and_on_loopback_only(name, env, port):
    published = [
        (service, each["host_ip"], each["published"], each["target"])
        for service, settings in compose_config(name, **env)["services"].items()
        for each in settings.get("ports", [])
    ]
    assert published == [(FRONT_DOOR[name], "127.0.0.1", port, 8000)]


def test_only_the_service_can_reach_redis(name):
    config = compose_config(name)
    (network,) = config["services"]["redis"]["networks"]
    members = {key for key, service in config["services"].items() if network in service["networks"]}

    assert members == {"redis", *replicas(config)}
    assert config["networks"][network]["internal"]


def test_redis_keeps_its_data_in_a_named_volume(name):
    config = compose_config(name)
    redis = config["services"]["redis"]
    mounts = {mount["target"]: mount["source"] for mount in redis["volumes"]}
    command = redis["command"]

    assert mounts[command[1]] == str(ROOT / "deploy" / "redis.conf")
    assert mounts[command[command.index("--dir") + 1]] in config["volumes"]


def test_replicas_wait_for_redis_and_get_the_tokens(name):
    for replica in replicas(compose_config(name, GRADWIRE_TOKENS="a:secret")).values():
        assert replica["build"]["context"] == str(ROOT)
        assert replica["depends_on"]["redis"]["condition"] == "service_healthy"
        assert replica["environment"]["GRADWIRE_TOKENS"] == "a:secret"
        assert replica["environment"]["GRADWIRE_ALLOWED_HOSTS"] == FRONT_DOOR[name]


def test_nginx_balances_exactly_the_replicas_that_compose_starts():
    config = compose_config(REPLICATED)
    nginx = config["services"]["nginx"]
    (mount,) = nginx["volumes"]
    assert mount["source"] == str(ROOT / "deploy" / "nginx.conf")

    upstreams = re.findall(r"server (\S+):8000", (ROOT / "deploy" / "nginx.conf").read_text())
    assert upstreams == list(replicas(config)) == list(nginx["depends_on"])
    assert len(upstreams) == 2

"""The service starts as its variables mean it to, or not at all."""

import subprocess
import sys

import psutil
import pytest

from tests.operations.tools import connect, problem, refusal_to_start
from tests.support.server import clean_environment
from tests.support.service import Service

pytestmark = pytest.mark.slow

TOKENS = "ada:a-long-enough-secret"
LINKED = ["gradwire", "gradwire-redis", "gradwire-workers", "gradwire-tls", "gradwire-data"]


def links(service):
    """What Kubernetes gives each pod for a Service of this name, and Docker for a link."""
    name, url = service.upper().replace("-", "_"), "tcp://10.96.0.7:80"
    endings = {"SERVICE_HOST": "10.96.0.7", "SERVICE_PORT": "80", "SERVICE_PORT_HTTP": "80"}
    endings |= {"PORT": url, "PORT_80_TCP": url, "PORT_80_TCP_PROTO": "tcp"}
    endings |= {"PORT_80_TCP_PORT": "80", "PORT_80_TCP_ADDR": "10.96.0.7"}
    endings |= {"NAME": f"/trainer/{service}", "ENV_GRADWIRE_PORT": "8000"}
    return {f"{name}_{ending}": value for ending, value in endings.items()}


def test_under_the_variables_of_kubernetes_it_listens_on_8000_and_is_healthy(tmp_path):
    injected = {name: value for service in LINKED for name, value in links(service).items()}
    # An address of its own, since port 8000 of the usual one may be the developer's.
    service = Service(env={"GRADWIRE_HOST": "127.80.0.1", **injected})
    service.command.remove("--port")
    service.command.remove(str(service.port))
    service.url = "http://127.80.0.1:8000"
    with service:
        assert service.url in service.log
        probe = [sys.executable, "-m", "gradwire_service.server.probe"]
        assert subprocess.run(probe, env=clean_environment(**service.env)).returncode == 0


@pytest.mark.parametrize("port", ["http", "65536", "-1"])
def test_any_other_port_that_is_no_port_is_refused(port):
    command = [sys.executable, "-m", "gradwire_service", "serve"]
    env = clean_environment(GRADWIRE_PORT=port)
    ended = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, "GRADWIRE_PORT" in ended.stderr) == (2, True)


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"GRADWIRE_TOKENS": ""}, "GRADWIRE_TOKENS"),
        ({"GRADWIRE_TOKEN": TOKENS}, "Set GRADWIRE_TOKENS"),
        ({"GRADWIRE_TOKEN": "a-secret", "GRADWIRE_ALLOW_ANONYMOUS": "1"}, "Set GRADWIRE_TOKENS"),
        ({"GRADWIRE_TOKENS_FILE": "/no/such/tokens"}, "Cannot read the token file"),
        ({"GRADWRIE_TOKENS": TOKENS}, "Set GRADWIRE_TOKENS"),
        ({"GRADWIRE_REDIS_URL": "redis://:a-secret@redis"}, "Set GRADWIRE_REDIS"),
        ({"GRADWIRE_MAX_SESSION": "5"}, "Set GRADWIRE_MAX_SESSIONS"),
        ({"GRADWIRE_REDIS": ""}, "GRADWIRE_REDIS is empty"),
        ({"GRADWIRE_CORS_ORIGINS": '"https://lab.example"'}, "quotes"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_variable_that_would_be_passed_over_is_refused(env, words, tmp_path):
    line = refusal_to_start(Service(env={"XDG_CONFIG_HOME": str(tmp_path), **env}, preload=True))
    assert words in line
    assert "-secret" not in line


def test_the_variables_of_callers_and_of_ones_own_scripts_are_left_alone(redis):
    env = {"GRADWIRE_TOKEN": "for-another-service", "GRADWIRE_URL": "https://lab.example"}
    env |= {"GRADWIRE_VERSION": "1", "GRADWIRE_REDIS_PASSWORD": "a", "GRADWIRE_LOG_LEVEL": ""}
    with Service(redis=redis.url, env=env) as service:
        assert service.status_of("/v1/sessions") == 200


def test_the_memory_limits_follow_its_share_of_the_machine(redis):
    share = (400 << 20) / psutil.virtual_memory().total
    env = {"GRADWIRE_MEMORY_SHARE": str(share)}
    with Service(redis=redis.url, env=env) as service, connect(service) as http:
        refusal = problem(http.post("/v1/sessions", json={"shapes": {"w": [2_000_000]}}), 413)
    assert refusal["limit"] in ("max_cache_bytes", "max_in_flight_bytes")

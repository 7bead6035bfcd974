"""`docker compose up`, as far as it goes without Docker: the same commands, on private ports."""

import subprocess
import tempfile
from pathlib import Path

import httpx
import psutil
import pytest
import redis as redis_py

from tests.install.image import Image
from tests.install.redis_container import RedisContainer
from tests.install.tools import ADAM_DELTAS, compose_config, create_session, take_step
from tests.support.redis_servers import make_certificate, wait_until
from tests.support.server import Server, clean_environment

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

TOKENS = "ada:a-long-enough-secret"


class ServiceContainer(Server):
    def __init__(self, image, redis=None, **shell):
        super().__init__()
        self.image, self.command = image, image.as_user(image.command)
        self.folder, self.env = image.workdir, image.env | {"GRADWIRE_PORT": str(self.port)}
        if redis:
            config = compose_config(image.context, "docker-compose.yml", **shell)
            for name, value in config["services"]["gradwire"]["environment"].items():
                if value is not None and name != "GRADWIRE_PORT":
                    self.env[name] = value.replace("redis:6379", f"127.0.0.1:{redis.port}")
        else:
            self.env |= shell

    def is_ready(self):
        check, env = self.image.as_user(self.image.health_check), clean_environment(**self.env)
        return subprocess.run(check, env=env, capture_output=True).returncode == 0


@pytest.fixture(scope="module")
def image(checkout):
    with tempfile.TemporaryDirectory(prefix="gradwire-image-") as root:
        Path(root).chmod(0o755)
        yield Image(checkout, Path(root))


@pytest.fixture(scope="module")
def store(image):
    with RedisContainer(image.context, image=image) as store:
        yield store


@pytest.fixture(scope="module")
def container(image, store):
    with ServiceContainer(image, store) as container:
        yield container


def test_the_service_is_not_root_and_listens_on_the_port_that_compose_publishes(image, container):
    assert image.uid != 0
    assert psutil.Process(container.pid).uids().effective != 0
    assert image.env["GRADWIRE_PORT"] == image.settings["EXPOSE"] == "8000"


def test_a_first_step_compiles_nothing(image, container):
    kernels = set(image.root.rglob("*.o"))
    assert kernels
    assert not list(image.workdir.rglob("*.o"))

    create_session(container.url, "first")

    assert take_step(container.url, "first", 0)["deltas"] == ADAM_DELTAS
    assert set(image.root.rglob("*.o")) == kernels


def test_redis_is_durable_and_evicts_nothing(store):
    wanted = {"appendonly": "yes", "appendfsync": "always", "maxmemory-policy": "noeviction"}
    with redis_py.Redis("127.0.0.1", store.port, decode_responses=True) as client:
        assert client.config_get(*wanted) == wanted


def test_an_answered_step_survives_killing_redis_and_the_service(container, store):
    create_session(container.url, "durable")
    answered = take_step(container.url, "durable", 0)

    store.kill()
    wait_until(lambda: not container.is_ready(), "the health check fails")
    container.kill()
    store.start()
    container.start()

    session = httpx.get(f"{container.url}/v1/sessions/durable", trust_env=False).json()
    assert session["step"] == 1
    assert take_step(container.url, "durable", 0) == answered
    assert take_step(container.url, "durable", 1)["step"] == 2


def test_it_answers_to_its_name_in_compose_and_to_no_web_page(container):
    url = container.url
    assert create_session(url, "by-name", Host="gradwire:8000").status_code == 201
    assert create_session(url, "published", Host="localhost:8000").status_code == 201
    assert create_session(url, "rebound", Host="site.example:8000").status_code == 403
    assert create_session(url, "posted", Origin="https://site.example").status_code == 403


def test_tokens_from_the_shell_end_anonymous_access(image, store):
    secret = "a-long-enough-secret-for-a-test"
    with ServiceContainer(image, store, GRADWIRE_TOKENS=f"ada:{secret}") as container:
        assert create_session(container.url, "mine").status_code == 401
        bearer = f"Bearer {secret}"
        assert create_session(container.url, "mine", Authorization=bearer).status_code == 201


def test_the_image_alone_refuses_to_be_open_by_accident(image):
    with pytest.raises(RuntimeError, match="--allow-anonymous"), ServiceContainer(image):
        pass


def test_the_image_alone_stores_in_its_users_home(image):
    with ServiceContainer(image, GRADWIRE_ALLOW_ANONYMOUS="true") as container:
        create_session(container.url, "embedded")
        assert take_step(container.url, "embedded", 0)["deltas"] == ADAM_DELTAS


@pytest.mark.parametrize("host", ["::", "::1", "127.0.0.2"])
def test_the_health_check_follows_the_host(image, host):
    with ServiceContainer(image, GRADWIRE_HOST=host, GRADWIRE_TOKENS=TOKENS) as container:
        assert container.is_ready()


def test_the_health_check_follows_tls(image):
    certificate = make_certificate(image.workdir)
    image.give_to_user(key := certificate.with_suffix(".key"))
    tls = {"GRADWIRE_TLS_CERT": str(certificate), "GRADWIRE_TLS_KEY": str(key)}
    with ServiceContainer(image, GRADWIRE_TOKENS=TOKENS, **tls) as container:
        assert "https://" in container.log

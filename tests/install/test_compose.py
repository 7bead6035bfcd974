"""What the compose files promise, read from them by Docker Compose itself."""

import re

import pytest
import typer

from gradwire_service.cli import app
from tests.install.tools import compose_config
from tests.operations.tools import refusal_to_start
from tests.plugins.files import PAGE
from tests.support.programs import ROOT
from tests.support.service import Service

pytestmark = pytest.mark.slow

SINGLE, REPLICATED = "docker-compose.yml", "deploy/docker-compose.yml"
FRONT_DOOR = {SINGLE: "gradwire", REPLICATED: "nginx"}
TOKENS = "ada:a-long-enough-secret"
OF_THE_CONTAINER = {"GRADWIRE_HOST": "0.0.0.0", "GRADWIRE_PORT": "8000", "GRADWIRE_DATA": ""}


@pytest.fixture(params=[SINGLE, REPLICATED])
def name(request):
    return request.param


def replicas(config):
    found = {name: service for name, service in config["services"].items() if "build" in service}
    assert found
    return found


@pytest.mark.parametrize(("env", "port"), [({}, "8000"), ({"GRADWIRE_PORT": "9000"}, "9000")])
def test_one_port_is_published_and_on_loopback_only(root, name, env, port):
    published = [
        (service, each["host_ip"], each["published"], each["target"])
        for service, settings in compose_config(root, name, **env)["services"].items()
        for each in settings.get("ports", [])
    ]
    assert published == [(FRONT_DOOR[name], "127.0.0.1", port, 8000)]


def test_only_the_service_can_reach_redis(root, name):
    config = compose_config(root, name)
    (network,) = config["services"]["redis"]["networks"]
    members = {key for key, service in config["services"].items() if network in service["networks"]}

    assert members == {"redis", *replicas(config)}
    assert config["networks"][network]["internal"]


def test_redis_keeps_its_data_in_a_named_volume(root, name):
    config = compose_config(root, name)
    redis = config["services"]["redis"]
    mounts = {mount["target"]: mount["source"] for mount in redis["volumes"]}
    command = redis["command"]

    assert mounts[command[1]] == str(root / "deploy" / "redis.conf")
    assert mounts[command[command.index("--dir") + 1]] in config["volumes"]


def test_replicas_wait_for_redis_and_get_the_tokens(root, name):
    for replica in replicas(compose_config(root, name, GRADWIRE_TOKENS="a:secret")).values():
        assert replica["build"]["context"] == str(root)
        assert replica["depends_on"]["redis"]["condition"] == "service_healthy"
        assert replica["environment"]["GRADWIRE_TOKENS"] == "a:secret"
        assert replica["environment"]["GRADWIRE_ALLOWED_HOSTS"] == FRONT_DOOR[name]


def test_nginx_balances_exactly_the_replicas_that_compose_starts(root):
    config = compose_config(root, REPLICATED)
    nginx = config["services"]["nginx"]
    (mount,) = nginx["volumes"]
    assert mount["source"] == str(root / "deploy" / "nginx.conf")

    upstreams = re.findall(r"server (\S+):8000", (root / "deploy" / "nginx.conf").read_text())
    assert upstreams == list(replicas(config)) == list(nginx["depends_on"])
    assert len(upstreams) == 2


def environments(root, *names, **shell):
    """What each replica's container would be given."""
    found = replicas(compose_config(root, *names, **shell)).values()
    return [{k: v for k, v in each["environment"].items() if v is not None} for each in found]


def write_env(folder, **variables):
    (folder / ".env").write_text("".join(f"{key}={value}\n" for key, value in variables.items()))


@pytest.mark.parametrize("written", [TOKENS, f'"{TOKENS}"', f"'{TOKENS}' # Ada's"])
def test_tokens_in_the_root_env_file_reach_every_replica(root, name, written):
    write_env(root, GRADWIRE_TOKENS=written)
    assert {each.get("GRADWIRE_TOKENS") for each in environments(root, name)} == {TOKENS}


def test_the_root_env_file_sets_the_published_port(root, name):
    write_env(root, GRADWIRE_PORT=9000)
    (port,) = compose_config(root, name)["services"][FRONT_DOOR[name]]["ports"]
    assert (port["published"], port["target"]) == ("9000", 8000)


@pytest.mark.parametrize("source", ["shell", ".env"])
def test_every_variable_of_the_service_is_passed_on(root, name, source):
    options = typer.main.get_command(app).commands["serve"].params
    given = {option.envvar: str(number) for number, option in enumerate(options, 1)}
    write_env(root, **(given if source == ".env" else dict.fromkeys(given, "99")))
    hosts = f"{FRONT_DOOR[name]},{given['GRADWIRE_ALLOWED_HOSTS']}"
    wanted = given | OF_THE_CONTAINER | {"GRADWIRE_ALLOWED_HOSTS": hosts}

    for environment in environments(root, name, **(given if source == "shell" else {})):
        assert {key: environment.get(key) for key in wanted} == wanted


def test_the_shell_wins_over_the_env_file_in_deploy_and_that_over_the_roots(root):
    def tokens(**shell):
        return {each["GRADWIRE_TOKENS"] for each in environments(root, REPLICATED, **shell)}

    write_env(root, GRADWIRE_TOKENS="a:root")
    write_env(root / "deploy", GRADWIRE_TOKENS="a:deploy")
    assert tokens() == {"a:deploy"}
    assert tokens(GRADWIRE_TOKENS="a:she=$ll") == {"a:she=$$ll"}  # As `config` writes a dollar.


def test_a_second_file_can_change_the_services(root, name):
    write_env(root, GRADWIRE_TOKENS=TOKENS)
    (root / "mine.yml").write_text("services: { redis: { mem_limit: 1g } }")
    redis = compose_config(root, name, "mine.yml")["services"]["redis"]
    assert (redis["image"], int(redis["mem_limit"])) == ("redis:8", 1 << 30)
    assert {each["GRADWIRE_TOKENS"] for each in environments(root, name, "mine.yml")} == {TOKENS}


def test_the_docs_override_mounts_plug_ins(root):
    (override,) = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
    (root / "mine.yml").write_text(override)
    service = compose_config(root, SINGLE, "mine.yml")["services"]["gradwire"]
    (mount,) = service["volumes"]
    assert (mount["source"], mount["read_only"]) == (str(root / "plugins"), True)
    assert service["environment"]["GRADWIRE_PLUGIN"] == mount["target"]
    assert service["environment"]["GRADWIRE_REDIS"] == "redis://redis:6379"


def test_the_docs_override_mounts_the_token_file(root):
    page = (ROOT / "docs" / "operations.md").read_text()
    (override,) = re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)
    (root / "mine.yml").write_text(override)
    (mount,) = compose_config(root, SINGLE, "mine.yml")["services"]["gradwire"]["volumes"]
    (root / "secrets").mkdir()
    (root / "secrets" / "tokens").write_text(TOKENS)
    (environment,) = environments(root, SINGLE, "mine.yml")
    path = environment["GRADWIRE_TOKENS_FILE"].replace(mount["target"], mount["source"], 1)
    with service_given(environment | {"GRADWIRE_TOKENS_FILE": path}) as service:
        assert service.status_of("/v1/sessions") == 401


def service_given(environment):
    """The container's variables, but for where it listens and stores."""
    elsewhere = ("GRADWIRE_HOST", "GRADWIRE_REDIS")
    return Service(
        env={
            k: v
            for k, v in environment.items()
            if v or k not in OF_THE_CONTAINER
            if k not in elsewhere
        }
    )


def test_with_nothing_set_the_service_starts(root, name):
    with service_given(environments(root, name)[0]) as service:
        assert service.status_of("/v1/sessions") == 200


@pytest.mark.parametrize(
    "mistake",
    [
        {"GRADWIRE_TOKENS": ""},
        {"GRADWIRE_TOKENS_FILE": ""},
        {"GRADWIRE_TOKEN": "secret"},
        {"GRADWIRE_TOKNES": TOKENS},
    ],
)
def test_a_mistake_in_the_env_file_does_not_start_an_open_service(root, name, mistake):
    write_env(root, **mistake)
    assert "GRADWIRE_TOKENS" in refusal_to_start(service_given(environments(root, name)[0]))


def test_the_replicas_together_take_three_tenths_of_the_host(root, name):
    assert sum(float(each["GRADWIRE_MEMORY_SHARE"]) for each in environments(root, name)) == 0.3

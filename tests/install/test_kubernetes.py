"""The manifests, built by kubectl as docs/kubernetes.md says, and their containers run locally."""

import base64
import copy
import os
import re
import shutil
import ssl
import subprocess

import httpx
import psutil
import pytest
import redis as redis_py
import yaml
from packaging.version import Version

from gradwire.version import __version__
from gradwire_service.server.memory import memory_limits
from gradwire_service.server.server import DRAIN_SECONDS
from tests.install.pods import RedisPod, ServicePod, nbytes
from tests.install.tools import ADAM_DELTAS, run
from tests.support.ports import free_port
from tests.support.programs import ROOT, program, search_path
from tests.support.redis_servers import make_certificate, wait_until
from tests.support.server import clean_environment

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs" / "kubernetes.md").read_text()
SERVICE, REDIS = "Deployment/gradwire", "StatefulSet/gradwire-redis"


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


def by_name(text):
    found = filter(None, yaml.safe_load_all(text))
    return {f"{each['kind']}/{each['metadata']['name']}": each for each in found}


def pod_of(workload):
    return workload["spec"]["template"]["spec"]


def container_of(workload):
    (container,) = pod_of(workload)["containers"]
    return container


@pytest.fixture(scope="module")
def shipped():
    return by_name(run(program("kubectl"), "kustomize", ROOT / "deploy"))


@pytest.fixture(scope="module")
def overlay(tmp_path_factory):
    """The reader's folder, with all that the page adds to its kustomization."""
    parent = tmp_path_factory.mktemp("kubernetes")
    shutil.copytree(ROOT / "deploy", parent / "gradwire" / "deploy")
    (folder := parent / "mine").mkdir()
    (folder / "kustomization.yaml").write_text("".join(blocks("yaml")))
    certificate = make_certificate(folder)
    certificate.with_suffix(".key").rename(folder / "key.pem")
    certificate.rename(folder / "cert.pem")
    return folder


@pytest.fixture(scope="module")
def objects(overlay):
    creations = [block for block in blocks("text") if "create secret" in block]
    # Print each object. The server is one that does not exist, so as never to reach a real cluster.
    offline = f"--server=http://127.0.0.1:{free_port()} --dry-run=client -o yaml"
    script = f'kubectl() {{ echo ---; command kubectl "$@" {offline}; }}\n'
    script += "".join(block for block in creations if "kubectl replace" not in block)
    env = {"PATH": search_path(), "KUBECONFIG": os.devnull}
    secrets = run("bash", "-ec", script, cwd=overlay, env=env)
    return by_name(run(program("kubectl"), "kustomize", overlay)) | by_name(secrets)


def with_secret(objects, name, **values):
    data = {key: base64.b64encode(value.encode()).decode() for key, value in values.items()}
    return copy.deepcopy(objects) | {f"Secret/{name}": {"data": data}}


def test_it_ships_no_secret_and_no_way_in_without_one(shipped):
    kinds = {name.partition("/")[0] for name in shipped}
    assert not kinds & {"Secret", "Namespace", "Ingress"}  # Deleting a namespace deletes the data.
    assert not re.search("optional|ANONYMOUS|NodePort|LoadBalancer", yaml.safe_dump(shipped))
    (config,) = (each for each in shipped.values() if each["kind"] == "ConfigMap")
    assert config["data"]["redis.conf"] == (ROOT / "deploy" / "redis.conf").read_text()


@pytest.mark.parametrize("name", [SERVICE, REDIS])
def test_a_pod_has_no_privilege_and_all_the_memory_that_it_counts_on(shipped, name):
    pod, container = pod_of(shipped[name]), container_of(shipped[name])
    assert pod["securityContext"]["runAsNonRoot"]
    assert pod["securityContext"]["seccompProfile"] == {"type": "RuntimeDefault"}
    assert pod["automountServiceAccountToken"] is pod["enableServiceLinks"] is False
    assert container["securityContext"] == {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
    }
    assert (
        container["resources"]["requests"]["memory"] == container["resources"]["limits"]["memory"]
    )


def test_the_service_agrees_with_its_image_and_writes_only_to_volumes(shipped):
    pod, container = pod_of(shipped[SERVICE]), container_of(shipped[SERVICE])
    dockerfile = (ROOT / "Dockerfile").read_text()
    assert f"USER {pod['securityContext']['runAsUser']}\n" in dockerfile
    assert Version(container["image"].removeprefix("gradwire:")) >= Version(__version__)
    assert f"EXPOSE {container['ports'][0]['containerPort']}\n" in dockerfile

    env = {each["name"]: each.get("value") for each in container["env"]}
    writable = {m["mountPath"] for m in container["volumeMounts"] if not m.get("readOnly")}
    assert writable == {env["TMPDIR"], env["XDG_CACHE_HOME"]}
    assert "GRADWIRE_KERNEL_CACHE" not in env
    assert not any("subPath" in mount for mount in container["volumeMounts"])

    _, pause = container["lifecycle"]["preStop"]["exec"]["command"]
    assert pod["terminationGracePeriodSeconds"] > int(pause) + DRAIN_SECONDS + 5


def test_each_selector_finds_its_own_pods_alone(shipped):
    def found(labels):
        pods = {n: shipped[n]["spec"]["template"]["metadata"]["labels"] for n in (SERVICE, REDIS)}
        return [name for name, own in pods.items() if labels.items() <= own.items()]

    for name, workload in (("gradwire", SERVICE), ("gradwire-redis", REDIS)):
        service = shipped[f"Service/{name}"]["spec"]
        assert found(service["selector"]) == [workload]
        assert found(shipped[workload]["spec"]["selector"]["matchLabels"]) == [workload]
        assert (
            service["ports"][0]["targetPort"] == container_of(shipped[workload])["ports"][0]["name"]
        )
    budget = shipped["PodDisruptionBudget/gradwire"]["spec"]
    assert found(budget["selector"]["matchLabels"]) == [SERVICE]
    policy = shipped["NetworkPolicy/gradwire-redis"]["spec"]
    assert found(policy["podSelector"]["matchLabels"]) == [REDIS]
    ((caller,),) = (rule["from"] for rule in policy["ingress"])
    assert found(caller["podSelector"]["matchLabels"]) == [SERVICE]


def test_the_page_gives_the_memory_that_the_limits_lead_to(shipped):
    memory = {
        n: nbytes(container_of(shipped[n])["resources"]["limits"]["memory"])
        for n in (SERVICE, REDIS)
    }
    limits = {name: size >> 20 for name, size in memory_limits(memory[SERVICE]).items()}
    assert (
        "{max_cache_bytes} MiB for sessions and {max_in_flight_bytes} MiB".format(**limits) in PAGE
    )
    (claim,) = shipped[REDIS]["spec"]["volumeClaimTemplates"]
    assert nbytes(claim["spec"]["resources"]["requests"]["storage"]) > 2 * memory[REDIS]


@pytest.mark.parametrize("password", ["", "short", "0123456789abcdef\n", "0123456789/abcdef@"])
def test_redis_does_not_start_with_a_password_that_is_weak_or_breaks_a_url(objects, password):
    pod = RedisPod(with_secret(objects, "gradwire-redis", password=password))
    env = clean_environment(**pod.env)
    ended = subprocess.run(pod.command, env=env, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, "openssl rand" in ended.stderr) == (1, True)


def test_the_pods_serve_a_step_that_outlives_redis_and_follow_the_token_secret(objects, overlay):
    assert container_of(objects[SERVICE])["image"] in blocks("text")[0]
    first, second = (overlay / "tokens").read_text().splitlines()
    objects = dict(objects)
    trusting = ssl.create_default_context(cafile=overlay / "cert.pem")
    with (
        RedisPod(objects) as store,
        ServicePod(objects, store) as service,
        httpx.Client(
            base_url=f"https://127.0.0.1:{service.port}/v1",
            verify=trusting,
            trust_env=False,
            timeout=120,
        ) as http,
    ):
        password = store.env["REDISCLI_AUTH"]
        assert (
            password not in " ".join(psutil.Process(store.pid).cmdline()) + store.log + service.log
        )
        with (
            redis_py.Redis.from_url(f"redis://127.0.0.1:{store.port}") as stranger,
            pytest.raises(redis_py.AuthenticationError),
        ):
            stranger.ping()
        with redis_py.Redis.from_url(service.env["GRADWIRE_REDIS"]) as client:
            assert client.info("memory")["maxmemory"] == pytest.approx(0.45 * (8 << 30))

        assert http.get("/sessions").status_code == 401
        http.headers["Authorization"] = f"Bearer {second.partition(':')[2]}"
        session = {"id": "a", "optimizer": {"name": "adam", "lr": 0.1}, "params": {"w": [1, 2]}}
        http.post("/sessions", json=session).raise_for_status()
        step = http.post("/sessions/a/step", json={"step": 0, "grads": {"w": [0.5, -0.5]}})
        assert step.json()["deltas"] == ADAM_DELTAS

        store.kill()
        assert not store.passes("liveness")
        assert (service.passes("liveness"), service.passes("readiness")) == (True, False)
        store.start()
        assert store.passes("liveness")
        wait_until(service.is_ready, "the service is ready again")
        assert http.get("/sessions/a").json()["step"] == 1

        objects |= with_secret(objects, "gradwire-tokens", tokens=first)
        service.update_volumes()
        wait_until(lambda: http.get("/sessions").status_code == 401, "the token is refused")
        assert service.terminate() == store.terminate() == 0

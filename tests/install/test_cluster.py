"""deploy/cluster.yml, as Docker Compose reads it, and its nodes as real processes."""

import json

import pytest

from benchmarks.two_hosts import LOOPBACK, ROOT, in_private_network, python_module
from tests.install.test_compose import SINGLE, TOKENS, environments, service_given, write_env
from tests.install.tools import compose_config, run

pytestmark = pytest.mark.slow

CLUSTER = "deploy/cluster.yml"
REPLICAS, NODES = ([f"{kind}-{n}" for n in range(1, 5)] for kind in ("replica", "redis"))


def test_each_replica_has_a_port_of_its_own_on_loopback(root):
    write_env(root, GRADWIRE_PORT_3=9000)
    published = {
        name: [(each["host_ip"], each["published"], each["target"]) for each in service["ports"]]
        for name, service in compose_config(root, CLUSTER)["services"].items()
        if "ports" in service
    }
    ports = [[("127.0.0.1", port, 8000)] for port in ("8001", "8002", "9000", "8004")]
    assert published == dict(zip(REPLICAS, ports, strict=True))
    with service_given(environments(root, CLUSTER)[0]) as service:
        assert service.status_of("/v1/sessions") == 200


def test_replicas_wait_for_every_node_and_are_otherwise_the_single_service(root):
    write_env(root, GRADWIRE_TOKENS=TOKENS)
    services = compose_config(root, CLUSTER)["services"]
    single = compose_config(root, SINGLE)["services"]["gradwire"]
    single["environment"] |= {
        "GRADWIRE_ALLOWED_HOSTS": ",".join(REPLICAS),
        "GRADWIRE_REDIS": f"redis+cluster://{','.join(NODES)}",
        "GRADWIRE_MEMORY_SHARE": str(0.3 / len(REPLICAS)),
    }
    single["depends_on"] = dict.fromkeys(NODES, single["depends_on"]["redis"])
    assert services.keys() == {*REPLICAS, *NODES}
    for name in REPLICAS:
        assert services[name] | {"ports": None} == single | {"ports": None}


def test_nodes_have_their_own_names_and_volumes_and_are_otherwise_the_single_redis(root):
    config = compose_config(root, CLUSTER)
    single = compose_config(root, SINGLE)["services"]["redis"]
    single["environment"]["CLUSTER_NODES"] = " ".join(NODES)
    single["healthcheck"]["test"] = ["CMD", "sh", "/etc/join-cluster.sh"]
    own = {"command": None, "volumes": None}
    assert config["networks"]["store"]["internal"]
    for name in NODES:
        node = config["services"][name]
        (data,) = (mount["source"] for mount in node["volumes"] if mount["target"] == "/data")
        assert data == f"{name}-data" in config["volumes"]
        assert node["command"][: len(single["command"])] == single["command"]
        assert node["command"][-2:] == ["--cluster-announce-hostname", name]
        assert node | own == single | own


def test_the_cluster_forms_once_and_keeps_its_sessions_when_addresses_change(root):
    services = compose_config(root, CLUSTER)["services"]
    command = in_private_network(LOOPBACK, python_module("tests.install.cluster_restarts"))
    run(*command, input=json.dumps(services), cwd=ROOT)

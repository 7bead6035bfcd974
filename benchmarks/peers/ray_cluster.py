"""A Ray cluster that stays on this machine."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from benchmarks.two_hosts import Network, require_no_way_out

Spawn = Callable[[type, str], Any]
CALLER, SERVER = "caller_host", "server_host"


@contextmanager
def ray_cluster() -> Iterator[Spawn]:
    """Start a node on each host. Yields `spawn(cls, CALLER or SERVER)`, which makes an actor."""
    # Left to itself, Ray asks cloud metadata addresses where it runs, even with usage statistics
    # off. A bootstrap file in the home folder stops that, and the private network backs it up.
    require_no_way_out()
    network = Network.current()
    with ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        (Path(home) / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        os.environ |= {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": str(int(network.has_two_hosts)),
        }
        import ray  # It reads those variables as it is imported.

        hosts = [CALLER] if network.has_two_hosts else [CALLER, SERVER]
        head = ray.init(
            "local",
            resources=dict.fromkeys(hosts, 1000),
            include_dashboard=False,
            log_to_driver=False,
            logging_level="ERROR",
            _node_ip_address=network.caller_ip,
        )
        stack.callback(ray.shutdown)
        if network.has_two_hosts:
            node = [
                *(str(Path(sys.executable).with_name("ray")), "start", "--block"),
                *("--address", head.address_info["gcs_address"]),
                *("--node-ip-address", network.server_ip),
                *("--resources", f'{{"{SERVER}": 1000}}'),
            ]
            stack.enter_context(network.serving(node, stdout=subprocess.DEVNULL))

        def spawn(cls: type, host: str) -> Any:
            # Actors reserve no core, so that there can be more of them than cores.
            return ray.remote(cls).options(num_cpus=0, resources={host: 1}).remote()

        yield spawn

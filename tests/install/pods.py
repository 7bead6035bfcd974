"""A pod's container without a cluster: its command, variables, volumes and probes, run locally.

A folder stands for each mount, and a port on loopback for each Service. Nothing enforces the
security context or the limits.
"""

import base64
import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
from pydantic import ByteSize, TypeAdapter

from tests.support import preloaded
from tests.support.programs import program
from tests.support.server import Server, clean_environment


def nbytes(quantity):
    return int(TypeAdapter(ByteSize).validate_python(quantity + "B"))


class Pod(Server):
    """`objects` maps "Kind/name" to a manifest, and `services` maps "name:port" to a local port."""

    def __init__(self, objects, workload, services=None):
        super().__init__()
        self._objects = objects
        self.spec = objects[workload]["spec"]["template"]["spec"]
        (self.container,) = self.spec["containers"]
        self.mounts = {
            m["mountPath"]: self.folder / m["name"] for m in self.container["volumeMounts"]
        }
        for folder in self.mounts.values():
            folder.mkdir()
        self.update_volumes()
        self._stand_ins = {path: str(folder) for path, folder in self.mounts.items()}
        self._stand_ins |= {name: f"127.0.0.1:{port}" for name, port in (services or {}).items()}
        for variable in self.container["env"]:
            self.env[variable["name"]] = self._value_of(variable)
        words = [*self.container.get("command", []), *self.container.get("args", [])]
        self.command = [self._local(word) for word in words]

    def update_volumes(self):
        """Swap in the files of Secrets and ConfigMaps by a link, as the kubelet does."""
        for volume in self.spec["volumes"]:
            if source := volume.get("secret"):
                files = self._secret(source["secretName"])
            elif source := volume.get("configMap"):
                files = self._objects[f"ConfigMap/{source['name']}"]["data"]
            else:
                continue
            if "items" in source:
                files = {item["path"]: files[item["key"]] for item in source["items"]}
            folder = self.folder / volume["name"]
            (version := folder / f"..{os.urandom(8).hex()}").mkdir()
            for name, text in files.items():
                (version / name).write_text(text)
                if not (folder / name).is_symlink():
                    (folder / name).symlink_to(Path("..data", name))
            (folder / "..next").symlink_to(version.name)
            (folder / "..next").replace(folder / "..data")

    def passes(self, probe):
        action = self.container[f"{probe}Probe"]
        if get := action.get("httpGet"):
            assert get["port"] in [port["name"] for port in self.container["ports"]]
            url = f"{get.get('scheme', 'HTTP').lower()}://127.0.0.1:{self.port}{get['path']}"
            try:  # The kubelet names the pod's address, and checks no certificate.
                reply = httpx.get(url, headers={"Host": "10.1.2.3"}, trust_env=False, verify=False)
            except httpx.TransportError:
                return False
            return reply.status_code == 200
        cli, *arguments = action["exec"]["command"]
        command, env = [cli, "-p", str(self.port), *arguments], clean_environment(**self.env)
        return subprocess.run(command, env=env, capture_output=True).returncode == 0

    def is_ready(self):
        return self.passes("startup") and self.passes("readiness")

    def _secret(self, name):
        data = self._objects[f"Secret/{name}"]["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def _value_of(self, variable):
        if "value" in variable:
            return re.sub(r"\$\((\w+)\)", lambda m: self.env[m[1]], self._local(variable["value"]))
        if key := variable["valueFrom"].get("secretKeyRef"):
            return self._secret(key["name"])[key["key"]]
        kind, resource = variable["valueFrom"]["resourceFieldRef"]["resource"].split(".")
        return str(nbytes(self.container["resources"][kind][resource]))

    def _local(self, text):
        pattern = "|".join(map(re.escape, self._stand_ins))
        return re.sub(pattern, lambda match: self._stand_ins[match[0]], text)


class RedisPod(Pod):
    def __init__(self, objects):
        super().__init__(objects, "StatefulSet/gradwire-redis")
        assert self.container["image"] == "redis:8"
        programs = Path(program("redis-server-8")).resolve().parent
        self.env["PATH"] = os.pathsep.join([str(programs), os.defpath])
        self.command += ["--bind", "127.0.0.1", "--port", str(self.port)]


class ServicePod(Pod):
    def __init__(self, objects, redis):
        (port,) = objects["Service/gradwire-redis"]["spec"]["ports"]
        services = {f"gradwire-redis:{port['port']}": redis.port}
        super().__init__(objects, "Deployment/gradwire", services)
        # The image's own entrypoint and variables.
        self.command = [sys.executable, "-m", "gradwire_service", *self.command]
        self.preloaded = preloaded.SERVICE
        self.env |= {"GRADWIRE_HOST": "0.0.0.0", "GRADWIRE_PORT": str(self.port)}

"""Which forward proxy, if any, the environment sets for a service's address."""

import ipaddress
import re
import urllib.request
from fnmatch import fnmatchcase

_WITH_PORT = re.compile(r"(\[.*\]|[^:]*):([0-9]+)")


def proxy_for(scheme: str, host: str, port: int) -> str | None:
    proxies = urllib.request.getproxies()
    proxy = proxies.get(scheme) or proxies.get("all")
    if not proxy or is_local(host):
        return None
    entries = re.findall(r"[^\s,;|\"']+", proxies.get("no", "").lower())
    if any(_exempts(entry, host.rstrip("."), port) for entry in entries):
        return None
    if urllib.request.proxy_bypass(host):  # This also reads the settings of macOS and Windows.
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def is_local(host: str) -> bool:
    if address := _address(host):
        return address.is_loopback or address.is_unspecified
    return f".{host.rstrip('.')}".endswith(".localhost")


def _exempts(entry: str, host: str, port: int) -> bool:
    """Whether one entry of NO_PROXY covers the host. Names are not resolved to addresses."""
    entry = entry.rpartition("://")[2].rstrip("/")
    if with_port := _WITH_PORT.fullmatch(entry):
        if int(with_port[2]) != port:
            return False
        entry = with_port[1]
    entry = entry.replace("[", "").replace("]", "")
    try:
        network = ipaddress.ip_network(entry, strict=False)
    except ValueError:
        name = entry.removeprefix("*.").strip(".")
        return fnmatchcase(host, name) or fnmatchcase(host, f"*.{name}")
    return (address := _address(host)) is not None and address in network


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return (address.version == 6 and address.ipv4_mapped) or address

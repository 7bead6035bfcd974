"""Cables that hold each frame back, for kernels that have no netem.

    python -m benchmarks.training.delay_line ONE_WAY_MS SWITCH_MAC HOST_END:SWITCH_END...

Each cable is a pair of TAP devices, which this makes. A frame is held only in the first cable that
it enters. So two workers are as far from each other as each is from a service on the switch.
"""

import fcntl
import os
import select
import struct
import sys
from collections import deque
from time import monotonic
from typing import NoReturn

# From linux/if_tun.h. With offloads, one read carries many packets, which keeps this process cheap.
_SET_INTERFACE, _SET_OFFLOADS = 0x400454CA, 0x400454D0
_TAP, _NO_PACKET_INFO, _OFFLOAD_HEADER = 0x2, 0x1000, 0x4000
_CHECKSUMS, _TCP_SEGMENTS = 0x1, 0x2
_SOURCE_MAC = slice(16, 22)  # After 10 bytes of offload header, and the destination.
_LARGEST_FRAME = 1 << 17


def _open_tap(name: str) -> int:
    tap = os.open("/dev/net/tun", os.O_RDWR)
    request = struct.pack("16sH22x", name.encode(), _TAP | _NO_PACKET_INFO | _OFFLOAD_HEADER)
    fcntl.ioctl(tap, _SET_INTERFACE, request)
    fcntl.ioctl(tap, _SET_OFFLOADS, _CHECKSUMS | _TCP_SEGMENTS)
    return tap


def _deliver(tap: int, frame: bytes) -> None:
    try:  # noqa: SIM105 (this runs for every frame)
        os.write(tap, frame)
    except OSError:  # That end is not up yet.
        pass


def _carry(delay_seconds: float, switch_mac: bytes, cables: list[tuple[int, int]]) -> NoReturn:
    from_hosts = dict(cables)
    other_end = from_hosts | {port: host for host, port in cables}
    held: deque[tuple[float, int, bytes]] = deque()
    while True:
        timeout = max(held[0][0] - monotonic(), 0) if held else None
        for tap in select.select(other_end, (), (), timeout)[0]:
            frame = os.read(tap, _LARGEST_FRAME)
            if tap in from_hosts or frame[_SOURCE_MAC] == switch_mac:
                held.append((monotonic() + delay_seconds, other_end[tap], frame))
            else:
                _deliver(other_end[tap], frame)
        while held and held[0][0] <= monotonic():
            _, tap, frame = held.popleft()
            _deliver(tap, frame)


def main(one_way_ms: str, switch_mac: str, *names: str) -> NoReturn:
    cables = [tuple(map(_open_tap, pair.split(":"))) for pair in names]
    print("ready", flush=True)
    _carry(float(one_way_ms) / 1000, bytes.fromhex(switch_mac.replace(":", "")), cables)


if __name__ == "__main__":
    main(*sys.argv[1:])

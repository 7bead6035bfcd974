"""Cables that hold each frame back, for kernels that have no netem.

    python -m benchmarks.training.delay_line ONE_WAY_MS SWITCH_MAC HOST_END:SWITCH_END...

Each cable is a pair of TAP devices, which this makes. A frame is held only in the first cable that
it enters. So two workers are as far from each other as each is from a service on the switch.
"""

import fcntl
import os
import struct
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from time import monotonic, sleep
from typing import NoReturn

# From linux/if_tun.h. With offloads, one read carries many packets, which keeps this process cheap.
_SET_INTERFACE, _SET_OFFLOADS = 0x400454CA, 0x400454D0
_TAP, _NO_PACKET_INFO, _OFFLOAD_HEADER = 0x2, 0x1000, 0x4000
_CHECKSUMS, _TCP_SEGMENTS = 0x1, 0x2
_SOURCE_MAC = slice(16, 22)  # After 10 bytes of offload header, and the destination.
_LARGEST_FRAME = 1 << 17
# Waking for each frame would take CPU time from the workers. On average a frame waits half a tick
# to be read and half a tick to be written, so it is held for one tick less.
_TICK_SECONDS = 0.002


def _open_tap(name: str) -> int:
    tap = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    request = struct.pack("16sH22x", name.encode(), _TAP | _NO_PACKET_INFO | _OFFLOAD_HEADER)
    fcntl.ioctl(tap, _SET_INTERFACE, request)
    fcntl.ioctl(tap, _SET_OFFLOADS, _CHECKSUMS | _TCP_SEGMENTS)
    return tap


def _frames(tap: int) -> Iterator[bytes]:
    with suppress(BlockingIOError):
        while True:
            yield os.read(tap, _LARGEST_FRAME)


def _deliver(tap: int, frame: bytes) -> None:
    with suppress(OSError):  # That end is not up yet.
        os.write(tap, frame)


def _carry(delay_seconds: float, switch_mac: bytes, cables: list[tuple[int, int]]) -> NoReturn:
    held: deque[tuple[float, int, bytes]] = deque()
    while True:
        sleep(_TICK_SECONDS)
        now = monotonic()
        due = now + delay_seconds - _TICK_SECONDS
        while held and held[0][0] <= now:
            _, tap, frame = held.popleft()
            _deliver(tap, frame)
        for host, port in cables:
            for frame in _frames(port):
                if frame[_SOURCE_MAC] == switch_mac:
                    held.append((due, host, frame))
                else:
                    _deliver(host, frame)
            held.extend((due, port, frame) for frame in _frames(host))


def main(one_way_ms: str, switch_mac: str, *names: str) -> NoReturn:
    cables = [tuple(map(_open_tap, pair.split(":"))) for pair in names]
    print("ready", flush=True)
    _carry(float(one_way_ms) / 1000, bytes.fromhex(switch_mac.replace(":", "")), cables)


if __name__ == "__main__":
    main(*sys.argv[1:])

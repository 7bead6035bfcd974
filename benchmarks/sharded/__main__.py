"""Time sync rounds in one configuration, and print a line of JSON.

Every worker and every replica has a host of its own, and there is a replica for each shard.
`ratio` is the all-reduce's time over Gradwire's, so above 1 Gradwire is the faster.
"""

import argparse
import json
import subprocess
import sys

from benchmarks.two_hosts import LOOPBACK, ROOT, Network, in_private_network, python_module


def main() -> int:
    if Network.current().link is None:  # Before the slow imports, so that they happen once.
        command = python_module("benchmarks.sharded", *sys.argv[1:])
        return subprocess.call(in_private_network(LOOPBACK, command), cwd=ROOT)

    from benchmarks.layouts import LAYOUTS, parameter_count
    from benchmarks.sharded import runs

    parser = argparse.ArgumentParser("python -m benchmarks.sharded", description=__doc__)
    add = parser.add_argument
    add("--layout", choices=LAYOUTS, default="char-gpt")
    add("--workers", type=_count, default=4)
    add("--shards", type=_count, default=1)
    add("--rate", default=runs.RATE, help="of each host's link, each way, or 'none'")
    add(
        "--store", choices=runs.PLACEMENTS, default="fast", help="; ".join(runs.PLACEMENTS.values())
    )
    add("--rounds", type=_count, help="that are timed; by default a few whole snapshot cycles")
    add("--peer", action="store_true", help="also time gloo's all-reduce")
    add("--buckets", type=_count, nargs="+", default=runs.BUCKETS, help="the peer's ways to try")
    flags = parser.parse_args()

    layout, rate = flags.layout, None if flags.rate == "none" else flags.rate
    setup = runs.Setup(flags.workers, flags.shards, flags.store, rate)
    ours = runs.time_gradwire(setup, [layout], flags.rounds)[layout]
    report = {"layout": layout, "model_bytes": 4 * parameter_count(layout), **setup._asdict()}
    report |= {"mean_ms": round(ours.mean_ms, 1), **ours._asdict()}
    report["rounds_ms"] = [round(ms, 1) for ms in ours.rounds_ms]
    if flags.peer:
        ways = runs.time_all_reduce(setup, [layout], flags.rounds, flags.buckets)[layout]
        buckets, peer = runs.best_way(ways)
        report["all_reduce"] = {
            "mean_ms": round(peer.mean_ms, 1),
            "buckets": buckets,
            "ms_by_buckets": {count: round(way.mean_ms, 1) for count, way in ways.items()},
        }
        report["ratio"] = round(peer.mean_ms / ours.mean_ms, 3)
    print(json.dumps(report))
    return 0


def _count(text: str) -> int:
    if (count := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return count


if __name__ == "__main__":
    sys.exit(main())

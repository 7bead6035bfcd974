"""Sync rounds on several replicas beside gloo's all-reduce, with every host on an equal link."""

import sys

from benchmarks.sharded.runs import Setup, best_way, time_all_reduce, time_gradwire
from benchmarks.tables import Rows, shown, with_ratio

_LAYOUTS = "char-gpt", "resnet18"
# The rows under each number of workers.
_SETUPS = {
    4: {
        "1 shard": Setup(4, 1),
        "2 shards": Setup(4, 2),
        "4 shards": Setup(4, 4),
        "4 shards, Cluster on the same links": Setup(4, 4, "cluster"),
    },
    8: {"4 shards": Setup(8, 4), "8 shards": Setup(8, 8)},
}


def against_all_reduce() -> Rows:
    times = [f"`{layout}`" for layout in _LAYOUTS]
    traffic = [f"`{layout}`, MB to and from the store" for layout in _LAYOUTS]
    rows: Rows = [["ms a round", *times, *traffic]]
    for workers, setups in _SETUPS.items():
        tried = time_all_reduce(Setup(workers), _LAYOUTS)
        print(f"{workers} workers", tried, file=sys.stderr)
        peers = [best_way(ways) for ways in tried.values()]
        times = [f"{shown(peer.mean_ms)} ({_way(buckets)})" for buckets, peer in peers]
        rows.append([f"{workers} workers, all-reduce", *times, *[None] * len(_LAYOUTS)])
        for name, setup in setups.items():
            results = list(time_gradwire(setup, _LAYOUTS).values())
            print(setup, results, file=sys.stderr)
            times = [
                with_ratio(ours.mean_ms, peer.mean_ms / ours.mean_ms)
                for ours, (_, peer) in zip(results, peers, strict=True)
            ]
            traffic = [
                f"{ours.to_store_bytes / 1e6:.1f}, {ours.from_store_bytes / 1e6:.1f}"
                for ours in results
            ]
            rows.append([f"{workers} workers, {name}", *times, *traffic])
    return rows


def _way(buckets: int) -> str:
    return "flat" if buckets == 1 else f"{buckets} buckets"

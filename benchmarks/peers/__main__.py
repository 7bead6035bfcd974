"""Time one peer and print {layout: figure} as JSON."""

import argparse
import json
import pkgutil

from benchmarks.layouts import LAYOUTS
from benchmarks.peers import PEERS, measure
from benchmarks.timing import SECONDS
from benchmarks.two_hosts import Network


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.peers", description=__doc__)
    units = ", ".join(f"{name} ({peer.unit})" for name, peer in PEERS.items())
    parser.add_argument("peer", choices=PEERS, metavar="PEER", help=units)
    parser.add_argument(
        "layouts", choices=LAYOUTS, nargs="+", metavar="LAYOUT", help=", ".join(LAYOUTS)
    )
    parser.add_argument("--link", help="put the server across a link of this rate, such as 1gbit")
    parser.add_argument("--count", type=int, help="callers of ray-callers, workers of ray-workers")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="least time for each timing")
    args = parser.parse_args()

    peer = PEERS[args.peer]
    if args.count and not peer.count:
        parser.error(f"{args.peer} takes no --count")
    if args.link or Network.current().link is None:
        figures = measure(**vars(args))
    else:
        timer = pkgutil.resolve_name(f"benchmarks.peers.{peer.timer}")
        count = {"count": args.count or peer.count} if peer.count else {}
        figures = timer(args.layouts, args.seconds, **count)
    print(json.dumps({layout: round(figure, 4) for layout, figure in figures.items()}))


main()

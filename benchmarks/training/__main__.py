"""Train with each METHOD in turn, and print a line of JSON for each.

A method is a name, then any options: powersgd:rank=4, gradwire:wire=int4:overlap=false or
'gradwire:wire={"name":"top_k","fraction":0.02}'.
"""

import argparse
import json
import re
import subprocess
import sys

from benchmarks.two_hosts import LOOPBACK, ROOT, Network, in_private_network, python_module


def main() -> int:
    if Network.current().link is None:  # Before the slow imports, so that they happen once.
        command = python_module("benchmarks.training", *sys.argv[1:])
        return subprocess.call(in_private_network(LOOPBACK, command), cwd=ROOT)

    from benchmarks.deployment import STORES
    from benchmarks.training.methods import METHODS
    from benchmarks.training.switch import Links
    from benchmarks.training.team import Run, team_on, warm_up_steps

    parser = argparse.ArgumentParser("python -m benchmarks.training", description=__doc__)
    add = parser.add_argument
    add("methods", nargs="+", metavar="METHOD", help=", ".join(map(repr, METHODS)))
    add("--workers", type=int, default=4)
    add("--rate", default="20mbit", help="of each worker's link, each way, or 'none'")
    add("--rtt-ms", type=float, default=0, help="the round trip between any two hosts")
    add("--steps", type=int, help="in all, and the schedule's length; by default enough to time")
    add("--seed", type=int, default=0)
    add("--evaluate-every", type=int, metavar="STEPS", help="besides the end of --steps")
    add("--store", choices=STORES, default="memory")
    flags = parser.parse_args()
    try:
        methods = [METHODS[text.split(":")[0]](**_options(text)) for text in flags.methods]
    except (KeyError, TypeError) as error:
        parser.error(f"no such method or option: {error}")

    links = Links(flags.workers, None if flags.rate == "none" else flags.rate, flags.rtt_ms)
    with team_on(links, flags.store) as team:
        for text, method in zip(flags.methods, methods, strict=True):
            steps = flags.steps or warm_up_steps(method) + max(12, 2 * method.period)
            marks = {steps} if flags.steps else set()
            if every := flags.evaluate_every:
                marks.update(range(every, steps + 1, every))
            result = team.run(Run(method, steps, None, flags.seed, frozenset(marks)))._asdict()
            times = {name: round(ms, 1) for name, ms in result.items() if name.endswith("_ms")}
            print(json.dumps({"method": text, **result, **times}), flush=True)
    return 0


def _options(method: str) -> dict[str, object]:
    """A wire stays text. Any other value is JSON."""
    pairs = (option.split("=", 1) for option in re.split(r":(?=\w+=)", method)[1:])
    return {name: value if name == "wire" else json.loads(value) for name, value in pairs}


if __name__ == "__main__":
    sys.exit(main())

"""Make the fault run on all sites at once, and print what struck and what was found."""

import argparse
import os
import signal
import sys
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed

from tests.faults.storm.calls import CALLS
from tests.faults.storm.run import run
from tests.faults.storm.scenarios import SCENARIOS
from tests.faults.storm.sites import SITES


def table(reports):
    rows = {}
    for place, report in enumerate(reports.values()):
        sums = {"**Faults**": report.faults.total()}
        found = {"**Lost, doubled or different**": len(report.findings)}
        for name, count in (
            dict(sorted(report.faults.items())) | sums | report.figures | found
        ).items():
            rows.setdefault(name, [0] * len(reports))[place] = count
    yield "| | " + " | ".join(SITES[site].title for site in reports) + " | In all |"
    yield "|---|" + "--:|" * (len(reports) + 1)
    for name, counts in rows.items():
        yield f"| {name} | " + " | ".join(f"{n:,}" for n in (*counts, sum(counts))) + " |"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults.storm", description=__doc__)
    parser.add_argument("--faults", type=int, default=10_000, help="in all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sites", nargs="+", choices=SITES, default=list(SITES))
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Each start would compile the source.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it ends its processes.
    options, reports = parser.parse_args(), {}
    share = -(-options.faults // len(options.sites))
    with ProcessPoolExecutor(len(options.sites)) as pool:
        runs = {
            pool.submit(run, site, share, options.seed, options.scenarios): site
            for site in options.sites
        }
        for done in as_completed(runs):
            if error := done.exception():  # The other sites' figures still hold.
                traceback.print_exception(error)
                continue
            reports[runs[done]] = report = done.result()
            print(
                f"{runs[done]}: {report.faults.total():,} faults",
                *report.findings,
                sep="\n",
                flush=True,
            )
    reports = {site: reports[site] for site in options.sites if site in reports}
    print(*table(reports), sep="\n")
    by_call = sum((report.by_call for report in reports.values()), Counter())
    print("\n| Call | Faults | Kinds of fault |\n|---|--:|--:|")
    for call in CALLS:
        counts = [count for (kind, _), count in by_call.items() if kind == call]
        print(f"| {call} | {sum(counts):,} | {len(counts)} |")
    return len(reports) < len(runs) or any(report.findings for report in reports.values())


if __name__ == "__main__":
    sys.exit(main())

"""Measure the tables of the docs, and write them and their charts into their pages."""

import argparse
import pkgutil
import subprocess
from collections import defaultdict

from benchmarks.tables import TABLES
from benchmarks.two_hosts import ROOT, in_private_network, python_module


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"of {', '.join(TABLES)}")
    parser.add_argument("--no-write", action="store_true", help="only print the tables")
    flags = parser.parse_args()
    names = flags.tables or TABLES
    if unknown := set(names) - TABLES.keys():
        parser.error(f"there is no table {min(unknown)}")
    for install in filter(None, (TABLES[name].install for name in names)):
        pkgutil.resolve_name(install)()
    # Tables of one module and one link are measured by one process, so that they can share runs.
    groups = defaultdict(list)
    for name in names:
        groups[TABLES[name].link, TABLES[name].measure.partition(":")[0]].append(name)
    for (link, _), group in groups.items():
        command = python_module("benchmarks.tables", *group, *["--no-write"] * flags.no_write)
        subprocess.run(in_private_network(link, command), cwd=ROOT, check=True)


if __name__ == "__main__":
    main()

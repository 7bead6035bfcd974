"""Measure the tables of docs/speed.md, and write them and the chart into the docs."""

import argparse
import json
import re
import subprocess

from benchmarks import chart
from benchmarks.tables import TABLES
from benchmarks.two_hosts import ROOT, in_private_network, python_module

PAGE = ROOT / "docs" / "speed.md"


def measure(name: str) -> list[list[str]]:
    command = in_private_network(TABLES[name].link, python_module("benchmarks.tables", name))
    return json.loads(subprocess.check_output(command, cwd=ROOT).splitlines()[-1])


def markdown(rows: list[list[str]]) -> str:
    heading, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([heading, "|---|" + "--:|" * (len(rows[0]) - 1), *body])


def write(name: str, table: str) -> None:
    place = re.compile(rf"(<!-- {name} -->\n)(?:\|.*\n)*")
    PAGE.write_text(place.sub(lambda found: f"{found[1]}{table}\n", PAGE.read_text()))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"of {', '.join(TABLES)}")
    parser.add_argument("--no-write", action="store_true", help="only print the tables")
    flags = parser.parse_args()
    names = flags.tables or TABLES
    if unknown := set(names) - TABLES.keys():
        parser.error(f"there is no table {min(unknown)}")
    for name in names:
        rows = measure(name)
        print(table := markdown(rows), end="\n\n", flush=True)
        if flags.no_write:
            continue
        write(name, table)
        if name == "link":
            chart.draw(rows, PAGE.parent / "images" / "speed.png")


if __name__ == "__main__":
    main()

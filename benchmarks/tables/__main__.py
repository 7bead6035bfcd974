"""Measure tables in this process's network, print them, and write them into the docs."""

import argparse
import pkgutil
import re
from collections.abc import Callable
from typing import Any

from benchmarks.tables import TABLES, shown
from benchmarks.two_hosts import ROOT


def markdown(rows: list[list[str]]) -> str:
    heading, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([heading, "|---|" + "--:|" * (len(rows[0]) - 1), *body])


def write(name: str, table: str) -> None:
    place = re.compile(rf"(<!-- {name} -->\n)(?:\|.*\n)*")
    page = ROOT / "docs" / TABLES[name].page
    page.write_text(place.sub(lambda found: f"{found[1]}{table}\n", page.read_text()))


def function(name: str) -> Callable[..., Any]:
    return pkgutil.resolve_name(f"benchmarks.tables.{name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--no-write", action="store_true")
    flags = parser.parse_args()
    for name in flags.tables:
        rows = [[shown(cell) for cell in row] for row in function(TABLES[name].measure)()]
        print(table := markdown(rows), end="\n\n", flush=True)
        if flags.no_write:
            continue
        write(name, table)
        if draw := TABLES[name].draw:
            function(draw)(rows)


if __name__ == "__main__":
    main()

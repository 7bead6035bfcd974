"""Measure one table in this process's network, and print its rows as JSON."""

import json
import pkgutil
import sys

from benchmarks.tables import TABLES, shown

if __name__ == "__main__":
    rows = pkgutil.resolve_name(f"benchmarks.tables.{TABLES[sys.argv[1]].measure}")()
    print(json.dumps([[shown(cell) for cell in row] for row in rows]))

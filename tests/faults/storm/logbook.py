"""What one caller sent and was told, in a file that outlives its process."""

import json


class Logbook:
    def __init__(self, folder, scenario, rank):
        self._path = folder / f"{scenario}.{rank}.log"
        self._path.touch()
        self._lines, self._read_bytes = [], 0

    def write(self, kind, **fields):
        with self._path.open("ab", buffering=0) as file:  # One write, which a kill cannot cut.
            file.write(json.dumps({"kind": kind, **fields}).encode() + b"\n")

    def read(self, kind):
        if self._path.stat().st_size > self._read_bytes:
            with self._path.open("rb") as file:
                file.seek(self._read_bytes)
                *whole, _ = file.read().split(b"\n")
            self._read_bytes += sum(len(line) + 1 for line in whole)
            self._lines += map(json.loads, whole)
        return [line for line in self._lines if line["kind"] == kind]

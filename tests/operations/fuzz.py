"""Fuzz the decoders and checkpoint import, guided by coverage. It needs `pip install atheris`.

    python -m tests.operations.fuzz FOLDER -max_total_time=600
    python -m tests.operations.fuzz FOLDER -max_total_time=60 --only=codec

FOLDER keeps the inputs found so far. `--only` names one of `fuzz_targets.TARGETS`, and the other
arguments are libFuzzer's. It stops at the first fault and saves the input there; give that file in
place of FOLDER to run it alone.
"""

import logging
import sys
from pathlib import Path

import atheris
import httpx

# numba cannot compile instrumented functions.
with atheris.instrument_imports(
    include=["gradwire", "gradwire_service", "zipfile"],
    exclude=["gradwire.protocol.codecs._int4_kernels"],
):
    from tests.operations import fuzz_targets

from tests.support.service import Service

if __name__ == "__main__":
    logging.disable()  # A replica logs each errand that fails.
    only = [word.removeprefix("--only=") for word in sys.argv if word.startswith("--only=")]
    with (
        Service() as service,
        httpx.Client(base_url=service.url, trust_env=False, timeout=120) as http,
    ):
        fuzz_targets.make_samples(http)
    targets = [fuzz_targets.TARGETS[name] for name in only or fuzz_targets.TARGETS]
    if not (folder := Path(sys.argv[1])).is_file():
        folder.mkdir(parents=True, exist_ok=True)
        for place, target in enumerate(targets):
            for number, seed in enumerate(target.seeds()):
                (folder / f"seed-{place}-{number}").write_bytes(bytes([place]) + seed)

    def check(data):
        """The first byte picks the decoder."""
        targets[sum(data[:1]) % len(targets)].check(data[1:])

    atheris.Setup([*sys.argv, f"-artifact_prefix={folder}/"], check)
    atheris.Fuzz()

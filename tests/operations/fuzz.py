"""Fuzz the decoders and checkpoint import, guided by coverage. It needs `pip install atheris`.

    python -m tests.operations.fuzz FOLDER -max_total_time=600

FOLDER keeps the inputs found so far. The other arguments are libFuzzer's. It stops at the first
fault and saves the input there; give that file in place of FOLDER to run it alone.
"""

import json
import sys
from pathlib import Path

import atheris
import httpx

with atheris.instrument_imports(include=["gradwire", "gradwire_service"]):
    from tests.operations import backups, properties, samples

from gradwire.protocol import safetensors
from gradwire_service.sessions.machine import checkpoints
from tests.support.service import Service

JSON, FILE, HEADER, BACKUP, MANIFEST, IDENTITY, CHECKPOINT = range(7)


def check(data):
    """The first byte picks the decoder. Some inputs leave out framing that mutation would break."""
    kind, rest = data[0] if data else JSON, data[1:]
    if kind == JSON:
        properties.check_json(rest)
    elif kind in (FILE, HEADER):
        if kind == HEADER:
            header, _, body = rest.partition(b"\0")
            rest = len(header).to_bytes(8, "little") + header + body
        properties.check_safetensors(rest)
        properties.check_checkpoint(rest)
    elif kind in (BACKUP, MANIFEST):
        backups.check_backup(backups.with_manifest(rest) if kind == MANIFEST else rest)
    elif kind == IDENTITY and rest:
        arrays, document = samples.take_apart(FILES[rest[0] % len(FILES)])
        ledger, _, identity = rest[1:].decode(errors="replace").partition("\0")
        texts = {"settings": json.dumps(document["settings"]), "identity": identity}
        backups.check_identity(samples.put_together(arrays, ledger=ledger, **texts))
    elif kind != IDENTITY:
        settings, _, ledger = rest.decode(errors="replace").partition("\0")
        arrays, _ = samples.take_apart(FILES[(kind - CHECKPOINT) % len(FILES)])
        properties.check_checkpoint(samples.put_together(arrays, settings=settings, ledger=ledger))


def seeds():
    rows = {"w": {"indices": [0, 2], "values": [[1, 2], [3, 4e-3]]}, "b": ["NaN", None]}
    for document in (samples.PARAMS, rows):
        for encoding in ("utf-8", "utf-8-sig", "utf-16"):
            yield bytes([JSON]) + json.dumps(document).encode(encoding)
    sparse = properties.json_tensors.read_named(rows, "grads")
    for file in [b"".join(safetensors.dump(sparse)), *FILES]:
        end = 8 + safetensors.header_size(file)
        yield bytes([FILE]) + file
        yield bytes([HEADER]) + file[8:end] + b"\0" + file[end:]
    yield bytes([BACKUP]) + backups.sample()
    yield bytes([MANIFEST]) + backups.manifest_text()
    for number, file in enumerate(FILES):
        same = checkpoints.write(backups.check_identity(file), None, with_identity=True)
        metadata = safetensors.load(b"".join(same))[1]
        yield bytes([IDENTITY, number]) + "{ledger}\0{identity}".format_map(metadata).encode()
    for kind, file in enumerate(FILES, CHECKPOINT):
        texts = map(json.dumps, samples.take_apart(file)[1].values())
        yield bytes([kind]) + "\0".join(texts).encode()


if __name__ == "__main__":
    with (
        Service() as service,
        httpx.Client(base_url=service.url, trust_env=False, timeout=120) as http,
    ):
        FILES = samples.make_checkpoints(http)
    if not (folder := Path(sys.argv[1])).is_file():
        folder.mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(seeds()):
            (folder / f"seed-{number}").write_bytes(seed)
    atheris.Setup([*sys.argv, f"-artifact_prefix={folder}/"], check)
    atheris.Fuzz()

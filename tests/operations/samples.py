"""Checkpoints of sessions in mid-run, which between them use every part of the format."""

import json

from gradwire.protocol import safetensors

PARAMS = {"w": [[1, 2], [3, 4], [5, 6]], "b": [1, 2], "s": 3}
STEP = {"grads": PARAMS, "loss": 1.0, "worker": "a"}
SETTINGS = [
    {"optimizer": "adamw", "schedule": {"name": "cosine", "total_steps": 9}, "ema": 0.9},
    {"optimizer": "sgd", "schedule": "plateau", "accumulate": 2, "clip": {"norm": 1}},
    {"optimizer": "sgd", "schedule": "hunt", "groups": [{"match": ["b"], "average": True}]},
    {"workers": {"mode": "async", "staleness_scaling": "inverse"}, "wire": "int8"},
    {"workers": {"mode": "sync", "count": 1}, "dtype": "float32"},
    {"workers": {"mode": "ssp", "count": 1, "max_lead": 2}},
]


def make_checkpoints(http, all_settings=SETTINGS):
    files = []
    for settings in all_settings:
        created = http.post("/v1/sessions", json={"params": PARAMS, **settings})
        path = f"/v1/sessions/{created.raise_for_status().json()['id']}"
        for step in range(3):
            http.post(f"{path}/step", json={"step": step, **STEP}).raise_for_status()
        http.post(f"{path}/metric", json={"value": 1, "report": 0}).raise_for_status()
        if "ema" in settings:
            http.post(f"{path}/metric", json={"name": "a", "value": 1}).raise_for_status()
        files.append(http.get(f"{path}/checkpoint").raise_for_status().content)
    return files


def take_apart(file):
    """A checkpoint's arrays, and its settings and ledger as one document."""
    arrays, metadata = safetensors.load(file)
    return arrays, {key: json.loads(metadata[key]) for key in ("settings", "ledger")}


def put_together(arrays, **texts):
    return b"".join(safetensors.dump(arrays, {"gradwire_format": "1", **texts}))

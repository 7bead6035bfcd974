"""Long runs without the wait: a checkpoint is given the history that they would have had."""

import base64
import json
import time

import numpy as np

from gradwire.protocol import safetensors
from gradwire_service.sessions.records import tracks
from gradwire_service.sessions.records.full_history import EXACT_UPDATES, History
from gradwire_service.sessions.records.history import UPDATES


def updates_with(losses):
    """One update at each step from 1, a millisecond apart, with noisy norms."""
    count, empty = len(losses), tracks.Track.of(UPDATES)
    steps, norms = np.arange(1.0, count + 1), np.random.default_rng(0).uniform(1, 2, count)
    times, zeros = time.time() - (count - steps) / 1000, np.zeros(count)
    measures = losses, zeros + 0.1, norms, norms / 10, zeros + np.nan
    return empty._replace(exact=np.stack([steps, steps, times, zeros, *measures]))


def with_history(checkpoint, losses, exact=EXACT_UPDATES):
    """The same file, after as many updates as there are losses. NaN is a loss that was not sent."""
    arrays, metadata = safetensors.load(checkpoint)
    history = History({UPDATES: updates_with(losses).folded_to(2048, keep_exact=exact)})
    ledger = json.loads(metadata["ledger"]) | {"step": len(losses), "updates": len(losses)}
    metadata["ledger"] = json.dumps(ledger | {"history": {}, "members": {}})
    metadata["history"] = base64.b64encode(history.to_bytes()).decode()
    return b"".join(safetensors.dump(arrays, metadata))

"""The state machine against a plain model, and its live state against its replayed one."""

import os
from collections import Counter

import pytest

from gradwire_service.optim import noise
from tests.machine.model import NOISE
from tests.machine.walk import Walk
from tests.plugins.files import loaded

COMMANDS = int(os.environ.get("GRADWIRE_TEST_COMMANDS", 12000))
FIRST_SEED = int(os.environ.get("GRADWIRE_TEST_SEED", 0))
MUST_OCCUR = {
    *("updated", "gathered", "dropped", "restarted", "declined", "held", "wait"),
    *("moved", "ended", "noised", "forgotten", "overdue", "closed on request"),
    *("token granted", "token revoked"),
    *("went away from population", "went away from async"),
    *("resend gave deltas", "resend gave params", "restore", "fork", "reimport", "join", "leave"),
    *(f"{what} previews held: True" for what in ("deltas", "round", "params")),
    *(f"{what} previews held: False" for what in ("deltas", "round", "params")),
    *(f"shards in {mode}" for mode in (None, "sync", "async", "ssp", "population")),
}


@pytest.fixture(autouse=True)
def plugins_and_known_noise(monkeypatch):
    monkeypatch.setattr(noise, "standard_normal", lambda size: NOISE)
    with loaded("tests.machine.plugin"):
        yield


@pytest.mark.slow
@pytest.mark.timeout(0 if "GRADWIRE_TEST_COMMANDS" in os.environ else 300)
def test_random_commands_on_random_settings():
    seen, seed, left = Counter(), FIRST_SEED, COMMANDS
    while left:
        count = min(left, 1000 if seed % 50 == 49 else 100)
        try:
            (walk := Walk(seed)).go(count)
        except BaseException as error:
            error.add_note(f"GRADWIRE_TEST_SEED={seed}")
            raise
        seen, seed, left = seen + walk.seen, seed + 1, left - count
    print(dict(seen))
    assert (+seen).keys() >= MUST_OCCUR

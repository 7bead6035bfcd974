"""Random walks. GRADWIRE_TEST_MINUTES makes them go on for that long, from other seeds.

GRADWIRE_TEST_SEED then sets the first seed.
"""

import itertools
import os
import time
from collections import Counter

import pytest

from tests.jax_adapter.lossy_walk import WIRES, LossyWalk
from tests.jax_adapter.walk import Walk

pytestmark = pytest.mark.slow

MINUTES = float(os.environ.get("GRADWIRE_TEST_MINUTES", 0))
FIRST_SEED = int(os.environ.get("GRADWIRE_TEST_SEED", time.time()))


@pytest.mark.timeout(300 + 60 * MINUTES)
@pytest.mark.parametrize(("kind", "walks", "moves"), [(Walk, 3, 25), (LossyWalk, len(WIRES), 12)])
def test_remote_agrees_with_its_oracle_or_raises(impatient, proxy, client, kind, walks, moves):
    tally, end = Counter(), time.monotonic() + 60 * MINUTES
    for seed in itertools.count(FIRST_SEED) if MINUTES else range(walks):
        try:
            kind(seed, impatient, proxy, client, tally).go(moves)
        except BaseException as error:
            error.add_note(f"The walk's seed is {seed}.")
            raise
        tally["walks"] += 1
        proxy.requests.clear()
        if MINUTES and time.monotonic() > end:
            break
    print(dict(tally))
    assert tally["interrupts"]
    assert kind is Walk or tally["errors carried"]

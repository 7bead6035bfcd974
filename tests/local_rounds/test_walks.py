"""After any calls, faults and restarts, the model is where a plain outer optimizer would put it.

GRADWIRE_TEST_MINUTES sets how long to go on, and GRADWIRE_TEST_SEED the first seed.
"""

import itertools
import os
import time
from collections import Counter

import pytest

from tests.client.test_interruptions import pytestmark as after_ctrl_c
from tests.local_rounds.stream_walk import StreamWalk
from tests.local_rounds.walk import Walk

pytestmark = [pytest.mark.slow, after_ctrl_c]
MINUTES = float(os.environ.get("GRADWIRE_TEST_MINUTES", "0"))
FIRST_SEED = int(os.environ.get("GRADWIRE_TEST_SEED", "0"))
WALKS, MOVES = 5, 40


def seeds():
    deadline = time.monotonic() + 30 * MINUTES  # Each of the two kinds gets half.
    later = itertools.count(FIRST_SEED + WALKS)
    yield from range(FIRST_SEED, FIRST_SEED + WALKS)
    yield from itertools.takewhile(lambda _: time.monotonic() < deadline, later)


@pytest.mark.timeout(300 + 60 * MINUTES)
@pytest.mark.parametrize("kind", [Walk, StreamWalk])
def test_random_walks_agree_with_a_plain_outer_optimizer(client, impatient, proxy, kind):
    counts = Counter()
    for seed in seeds():
        walk = kind(seed, client, impatient, proxy)
        try:
            for _ in range(MOVES):
                walk.move()
        except BaseException as error:
            error.add_note(f"Seed {seed}, {walk.method}, workers {walk.team}, {walk.arguments}")
            error.add_note(str(walk.log))
            raise
        walk.rounds.close()
        walk.service().delete()
        counts += walk.counts + Counter(walks=1)
    print(dict(sorted(counts.items())))
    assert counts["rounds that count"] and counts["interrupts"] and counts["restart"]

"""Stretches against plain Python on the points that they stand for, and a history's bytes."""

import math
import random
import zlib
from itertools import pairwise
from statistics import fmean

import msgspec
import numpy as np
import pytest

from gradwire_service.sessions.machine import curves
from gradwire_service.sessions.records import tracks
from gradwire_service.sessions.records.full_history import History
from gradwire_service.sessions.records.history import UPDATES, Point, not_finite
from gradwire_service.sessions.replica.pages import FULL, paged

LOSSES = [None, None, math.nan, math.inf, -math.inf]


def run_of(count, seed):
    """Each step with the loss that was sent. Some are missing, not finite, or spikes."""
    rng, step, sent = random.Random(seed), 0, {}
    share = rng.choice([0, 0.1, 0.99])
    for _ in range(count):
        step += rng.choice([1, 1, 3])
        usual = rng.gauss(0, 1) * (1e6 if rng.random() < 0.01 else 1)
        sent[step] = rng.choice(LOSSES) if rng.random() < share else usual
    return sent


def history_of(sent, series=UPDATES):
    points = []
    for count, (step, loss) in enumerate(sent.items(), 1):
        value = None if (kind := not_finite(loss)) else loss
        point = Point(step, step / 2, value, value, 0.1, updates=count, not_finite=kind)
        points.append((series, point))
    return History.of(points)


def check(points, sent):
    """The points cover the run once. Each is true at its step, and of its stretch."""
    covered = []
    for point in points:
        stretch = point.get("stretch", {"first": point["step"], "last": point["step"], "count": 1})
        steps = [step for step in sent if stretch["first"] <= step <= stretch["last"]]
        given = [step for step in steps if sent[step] is not None]
        covered += steps
        assert (point["step"], stretch["count"]) == ((given or steps)[-1], len(steps))
        kind = not_finite(loss := sent[point["step"]])
        assert (point["loss"], point.get("not_finite", {}).get("loss")) == (
            None if kind else loss,
            kind,
        )
        if "values" in stretch:
            finite = [sent[step] for step in given if math.isfinite(sent[step])]
            expected = {"count": len(finite), "not_finite": len(given) - len(finite)}
            for name, measure in {"mean": fmean, "min": min, "max": max}.items():
                expected[name] = pytest.approx(measure(finite), abs=1e-9) if finite else None
            assert stretch["values"].get("loss") == (expected if given else None)
            assert stretch["values"]["lr"]["mean"] == 0.1
            assert stretch["values"].keys() <= {"loss", "lr"}
    assert covered == list(sent)


@pytest.mark.parametrize("seed", range(30))
def test_any_range_at_any_resolution_is_true(seed):
    rng = random.Random(seed)
    sent, most = run_of(rng.choice([1, 7, 64, 65, 400]), seed), rng.choice([2, 3, 17, 64, 1000])
    first, last = rng.choice([(0, 10**6), sorted(rng.choices(list(sent), k=2))])
    within = {step: loss for step, loss in sent.items() if first <= step <= last}
    found = curves.read(history_of(sent), first, last, most)
    check(found["points"], within)
    assert found["thinned"] == (len(within) > most)
    assert min(len(within), most // 2) <= len(found["points"]) <= most
    assert "stretch" not in found["points"][-1]


@pytest.mark.parametrize("seed", range(10))
def test_folding_bit_by_bit_loses_no_spike_and_moves_no_end(seed):
    rng, whole = random.Random(seed), history_of(sent := run_of(500, seed))[UPDATES]
    folded, done = whole.part(0, 0), 0
    while done < 500:
        more = whole.part(done, done := done + rng.randint(1, 60))
        folded = tracks.Track.joined([folded, more]).folded_to(16)
    assert np.array_equal(folded.extents(), whole.folded_to(16).extents())
    for most in (3, 100):
        check(curves.read(History({UPDATES: folded}), 0, 10**6, most)["points"], sent)


def test_a_mean_of_huge_losses_does_not_overflow():
    sent = dict.fromkeys(range(1, 8), np.finfo(float).max)
    first, _ = curves.read(history_of(sent), 0, 9, 2)["points"]
    assert first["stretch"]["values"]["loss"]["mean"] == sent[1]


def test_pages_hold_it_all_in_order_of_step():
    updates = history_of(run_of(2 * FULL, 0)).changed(lambda each: each.folded_to(8, FULL + 9))
    history = History.joined([updates, history_of(run_of(FULL, 1), "metrics.é")])
    stretches, *exact = pages = paged(history)
    assert [page.points for page in pages] == [0, FULL, FULL, 9] and stretches.first == 1
    assert all(a.last <= b.first for a, b in pairwise(exact))
    again = History.joined(History.from_bytes(page.data) for page in pages)
    assert again.to_bytes() == history.to_bytes()


@pytest.mark.parametrize("seed", range(8))
def test_damaged_bytes_are_refused_or_can_be_read(seed):
    rng = random.Random(seed)
    history = History.joined([history_of(run_of(9, seed), each) for each in (UPDATES, "metric")])
    plain = zlib.decompress(history.changed(lambda each: each.folded_to(2, 2)).to_bytes())
    for _ in range(200):
        data, start = bytearray(plain), rng.randrange(len(plain))
        data[start : start + rng.choice([0, 1, 1, 1, 1, 8])] = rng.choice([b"\xff", b"\x7f", b"\0"])
        try:
            (damaged := History.from_bytes(zlib.compress(data))).check()
        except ValueError:
            continue
        with np.errstate(all="raise", under="ignore"):
            assert msgspec.json.encode(curves.read(damaged, 0, 2**53, 2)) and paged(damaged)


@pytest.mark.parametrize("data", [b"", b"x", zlib.compress(b"\x80")[:-1], zlib.compress(b"\x01")])
def test_what_is_no_history_is_refused(data):
    with pytest.raises(ValueError):
        History.from_bytes(data)


def test_a_small_file_cannot_unpack_to_any_size():
    with pytest.raises(ValueError, match="too long"):
        History.from_bytes(zlib.compress(bytes(65 << 20), 1))

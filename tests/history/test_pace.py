"""The speed that a session shows, on a clock that the test sets."""

import pytest
from pytest import approx

from gradwire_service.sessions.machine import views
from tests.machine.journal import Journal, created, gradient_step


def speed_after(gaps, workers=None):
    journal = Journal(created(workers=workers and {"mode": "async"}))
    for place, gap in enumerate(gaps):
        journal.pass_time(gap)
        worker = workers and workers[place % len(workers)]
        journal.run(gradient_step(journal.live, [1.0], worker=worker))
    assert views.summary(journal.live)["stepped_at"] == journal.wall
    return views.summary(journal.live)["steps_per_second"]


@pytest.mark.parametrize("before", [[0], [0, 0.5], [0, 0.5, 0.5, 0.5], [0, 600]], ids=str)
def test_a_pause_is_no_part_of_it(before):
    assert speed_after([*before, 600, 0.25, 0.25]) == approx(4)


def test_it_is_unknown_just_after_a_pause():
    assert speed_after([0, 0.5, 0.5, 600]) is None


def test_a_run_that_has_become_slow_shows_that():
    assert speed_after([0, 0.5, 0.5, 60, 60]) == approx(1 / 60)


@pytest.mark.parametrize(("burst", "gap"), [(4, 1.25), (8, 20)])
@pytest.mark.parametrize("since_the_gap", [0, 2])
def test_a_pause_that_keeps_coming_is_the_runs_own_pace(burst, gap, since_the_gap):
    cycle = [gap, *[0.01] * (burst - 1)]
    gaps = cycle * 4 + cycle[: 1 + since_the_gap]
    assert speed_after(gaps) == approx(burst / sum(cycle))
    assert speed_after(gaps + [0.5] * 150) == approx(2, rel=0.01)


def test_workers_that_come_in_bursts_have_not_paused():
    assert speed_after([60, 0, 0] * 3 + [60, 0], "abc") == approx(1 / 20)


def test_each_workers_return_from_one_pause_is_not_a_slow_step():
    assert speed_after([1] * 6 + [600, 1, 1], "abc") is None
    assert speed_after([1] * 6 + [600, 1, 1, 1], "abc") == approx(1)

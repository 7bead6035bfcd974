import numpy as np

from gradwire_service.optim import SCHEDULES, Progress
from gradwire_service.optim.search import Trial

Hunt = SCHEDULES["hunt"]


def play(probes, **options):
    """Feeds each probe's losses, which must end just where the hunt restarts."""
    hunt, progress = Hunt(divisor=2, probe_steps=4, **options), Progress()
    for number, losses in enumerate(probes):
        assert hunt.is_active(progress)
        assert hunt.needs_loss(progress)
        assert hunt.rate(8, 0, progress) == 8 / 2**number
        for place, loss in enumerate(losses, 1):
            progress, restart = hunt.judge(progress, Trial(loss, np.ones(1)))
            assert restart == (place == len(losses))
    return hunt.rate(8, 0, progress), hunt.is_active(progress)


def test_it_divides_while_probes_diverge_or_improve_and_keeps_the_best():
    probes = [[1, 4.1], [1, 3.9, None], [1, None], [1, 1, 0, 0.5], [1, 1, 1, 0.2]]
    assert play(probes) == (0.25, True)
    assert play([*probes, [1, 0, 0, 0.3]]) == (0.5, False)


def test_probes_that_learn_nothing_do_not_end_it():
    assert play([[1, 1, 1, 0.95], [1, 1, 1, 0.96]]) == (2, True)


def test_negative_losses_work():
    assert play([[-1, 2.5], [-1, -1, -2, -3], [-1, -1, -2, -2]]) == (4, False)


def test_the_cap_ends_it():
    assert play([[1, 1, 1, 0.5], [1, 1, 1, 0.4]], max_probes=2) == (4, False)
    assert play([[1, 9], [1, 9]], max_probes=2) == (2, False)


def test_a_bad_gradient_ends_a_probe():
    assert Hunt().judge(Progress(), Trial(1.0, None)).restart

"""BatchNorm's statistics, with workers that do not wait for one another."""

import numpy as np
import pytest

from gradwire import LocalRounds

pytestmark = pytest.mark.slow
ASYNC, SSP = {"mode": "async"}, {"mode": "ssp", "count": 4, "max_lead": 2}
TRUE = 0.001


class Team:
    """Workers whose variance starts at about 1, and reaches the true one in every round."""

    def __init__(self, client, id, size, method="fedavg", workers=ASYNC, **settings):
        self.models = [{"running_var": np.ones(1) + rank / 100} for rank in range(size)]
        self.rounds = [
            LocalRounds(client, model, method, id=id, worker=rank, workers=workers, **settings)
            for rank, model in enumerate(self.models)
        ]

    def sync(self, rank):
        self.models[rank]["running_var"][:] = TRUE
        self.rounds[rank].sync()
        return self.models[rank]["running_var"].item()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"method": "fedadam", "workers": SSP},
        {"method": "diloco"},
        {"method": "diloco", "optimizer": {"period": 1}},
        {"accumulate": 2},
        {"local_steps": 2},
        {"resume": False},
    ],
    ids=str,
)
def test_a_variance_settles_without_going_below_zero(client, id, settings):
    team = Team(client, id, 4, **settings)
    seen = [team.sync(rank) for rank in [1, 2, 3, 0] * 10]
    assert TRUE <= min(seen) == seen[-1] < (0.1 if "accumulate" in settings else 0.01)


@pytest.mark.parametrize("method", ["fedavg", "diloco"])
@pytest.mark.parametrize("others_leave", [False, True])
def test_a_straggler_does_not_repeat_the_others_change(client, id, method, others_leave):
    team = Team(client, id, 3, method)
    before = [team.sync(rank) for rank in [0, 1] * 12][-1]
    if others_leave:
        team.rounds[0].close(), team.rounds[1].close()
    assert before / 2 < team.sync(2) <= before < 0.02


def test_clients_that_pull_and_train_in_turn_send_all_of_their_change(client, id):
    team, seen = Team(client, id, 3), []
    for rank in range(3):
        team.rounds[rank].pull()
        seen.append(team.sync(rank))
    assert seen[0] > seen[1] > seen[2] == pytest.approx(TRUE)

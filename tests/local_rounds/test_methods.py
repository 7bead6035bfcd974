"""Each method's numbers, and the sessions that release 0.1.0 made under the same names."""

import numpy as np
import pytest

from gradwire import Conflict, LocalRounds
from tests.local_rounds.outer import METHODS, Outer

ALONE = {"workers": {"mode": "sync", "count": 1}, "worker": 0}
FORMER = {"lr": 0.01, "betas": [0.9, 0.99], "eps": 1e-3}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "options"),
    [(method, {}) for method in METHODS]
    + [(method, {"lr": 0.3, "betas": [0.5, 0.8], "eps": 0.05}) for method in METHODS[2:]],
)
def test_rounds_give_the_papers_numbers(client, method, options):
    rng, model = np.random.default_rng(0), np.zeros(20)
    rounds = LocalRounds(client, model, method, optimizer=options)
    outer = Outer(method, {"w": np.zeros(20)}, **options)
    for _ in range(15):
        model += (change := rng.normal(size=20) * np.logspace(-5, 0, 20))
        rounds.sync()
        outer.step({"w": change})
        np.testing.assert_allclose(model, outer.x["w"], rtol=1e-8, atol=1e-14)


@pytest.mark.slow
@pytest.mark.parametrize("team", [{}, ALONE])
@pytest.mark.parametrize("rule", ["adam", "yogi"])
def test_a_session_of_the_first_release_goes_on_and_can_be_upgraded(client, id, caplog, rule, team):
    made = {"optimizer": {"name": rule, **FORMER, "lr": 0.5}, "groups": [], **team}
    old, twin = (client.create({"w": np.zeros(1)}, id=name, **made) for name in (id, None))
    for session in old, twin:
        session.update({"w": np.zeros(1)}, {"w": [-1]})

    def join():
        options = {"optimizer": {"lr": 0.5}, "id": id, "resume": True, **team}
        return LocalRounds(client, model, f"fed{rule}", **options)

    model = {"w": np.zeros(1)}
    rounds = join()
    model["w"] += 2
    rounds.sync()
    twin.update(expected := twin.params(), {"w": [-2]})
    assert model["w"] == pytest.approx(expected["w"], rel=1e-12)
    assert f"patch(optimizer={{'name': 'fed{rule}', 'lr': 0.5}})" in caplog.text

    rounds.session.patch(optimizer={"name": f"fed{rule}", "lr": 0.5})
    caplog.clear()
    rounds, before = join(), model["w"].copy()
    assert "0.1.0" not in caplog.text
    assert rounds.session.settings["optimizer"]["name"] == f"fed{rule}"
    rounds.sync()
    assert model["w"] > before  # Only the momentum that was kept can have moved it.


def test_other_settings_than_the_sessions_are_refused_in_todays_terms(client, id):
    LocalRounds(client, np.zeros(1), "fedadam", id=id, **ALONE)
    with pytest.raises(Conflict, match=r"optimizer\.lr"):
        LocalRounds(client, np.zeros(1), "fedadam", optimizer={"lr": 1}, id=id, **ALONE)


def test_an_option_that_only_the_former_rule_has_still_works(client, caplog):
    rounds = LocalRounds(client, np.zeros(1), "fedadam", optimizer={"amsgrad": True})
    assert rounds.session.settings["optimizer"]["name"] == "adam"
    assert "bias-corrected" in caplog.text

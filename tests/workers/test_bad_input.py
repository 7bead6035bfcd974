"""One worker's mistake harms no other, and nothing wedges a session."""

import pytest

from tests.workers.team import DESCENT, gist, problem

ADAM32 = {"dtype": "float32", "optimizer": {"name": "adam", "lr": 1, "eps": 0}}
SETUPS = {
    "sync": {"mode": "sync", "count": 2, "settings": ADAM32},
    "ssp": {"mode": "ssp", "count": 2, "max_lead": 1, "settings": ADAM32},
    "async": {"mode": "async", "settings": ADAM32},
    "fedbuff": {"mode": "async", "settings": ADAM32 | {"accumulate": 2}},
}
MISTAKES = [
    ({"grads": {"w": [None]}}, 422),
    ({"grads": {"w": [1e39]}}, 422),
    ({"grads": {"w": [1e30]}}, 422),  # Finite, but its square is not.
    ({"grads": {"w": [1, 2]}}, 422),
    ({"grads": {"v": [1]}}, 422),
    ({"grads": {"w": None}}, 422),
    ({"grads": {"w": {"indices": [1], "values": [1]}}}, 422),
    ({"weight": -1}, 422),
    ({"weight": 1e308}, 422),
    ({"lr": 1e300}, 422),
    ({"optimizer": {"betas": [2, 2]}}, 422),
    ({"worker": None}, 422),
    ({"worker": "x" * 513}, 413),
    ({"step": None}, 422),
    ({"step": 7}, 409),
]


@pytest.mark.parametrize("setup", SETUPS)
def test_a_bad_step_is_refused_alone_and_leaves_no_trace(form, setup):
    team = form(**SETUPS[setup])
    good = (team.enter if setup == "sync" else team.send_later)("a", 0, 2)
    if setup != "sync":
        good.result()
    before = team.call("GET")
    for mistake, status in MISTAKES:
        reply = team.call(
            "POST", "/step", **{"worker": "b", "step": 0, "grads": {"w": [2]}} | mistake
        )
        assert reply.get("status") == status, (mistake, reply)
    assert team.call("GET") == before
    assert team.send("b", 0, 2)["applied"]
    assert good.result()["applied"]
    assert team.params() == {"w": [pytest.approx(-team.call("GET")["updates"])]}


def test_a_round_that_overflows_only_as_a_whole_is_dropped(form):
    team = form("sync", count=2, settings={"dtype": "float32", "reduce": "sum"})
    for reply in team.round(0, a=3e38, b=3e38):
        assert gist(reply) == (False, 1, "deltas", 0)
        assert "overflows" in reply["reason"]
    assert gist(team.round(1, a=1, b=2)[0]) == (True, 2, "deltas", -3)


def test_a_buffer_that_overflows_only_as_a_whole_is_dropped(form):
    team = form("async", settings={"dtype": "float32", "reduce": "sum", "accumulate": 2})
    team.send("a", 0, 3e38)
    assert gist(team.send("b", 0, 3e38)) == (False, 2, "params", 0)
    team.send("a", 2, 1)
    assert gist(team.send("b", 2, 2)) == (True, 4, "params", -3)


ROWS = {"w": {"indices": [0], "values": [[1, 1]]}}
DENSE = {"w": [[1, 1], [1, 1]]}
HESSIAN = [[float(i == j) for i in range(4)] for j in range(4)]


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize(
    ("early", "change", "later"),
    [
        ({}, {"optimizer": "newton"}, {"hessian": HESSIAN}),
        ({"grads": ROWS}, {"optimizer": "newton"}, {"hessian": HESSIAN}),
        ({"grads": ROWS}, {"optimizer": "muon"}, {}),
        ({"optimizer": {"nesterov": False}}, {"optimizer": "adam"}, {}),
        ({"lr": 0.5}, {"groups": [{"match": ["w"], "lr": 2}]}, {}),
        ({}, {"schedule": "hunt"}, {"loss": 1}),
        ({}, {"schedule": {"name": "plateau", "every": 1}}, {"loss": 1}),
    ],
    ids=["hessian", "rows-newton", "rows-muon", "options", "groups", "hunt", "plateau"],
)
@pytest.mark.parametrize("alone", [False, True], ids=["joined", "alone"])
def test_a_change_of_settings_under_a_waiting_gradient_wedges_nothing(
    form, mode, early, change, later, alone
):
    def form_team():
        if mode == "sync":
            return form(mode, {"w": [[0, 0], [0, 0]]}, count=2)
        return form(mode, {"w": [[0, 0], [0, 0]]}, {"accumulate": 2, "optimizer": DESCENT})

    team, early = form_team(), {"grads": DENSE} | early
    waiting = (team.enter if mode == "sync" else team.send_later)("a", 0, **early)
    if mode == "async":
        waiting.result()
    team.patch(**change)
    if not alone:
        gist(team.send("b", 0, DENSE, **later))
    team.patch(accumulate=1, workers={"count": 1} if mode == "sync" else {})
    assert "applied" in waiting.result()
    # The first may be dropped, with a gradient from before the change that was still gathered.
    replies = [team.send("a", team.call("GET")["step"], DENSE, **later) for _ in range(2)]
    assert replies[-1]["applied"]


def test_workers_need_the_parameters(form):
    team = form("sync", count=1, settings={"params": None, "shapes": {"w": [1]}})
    assert problem(team.send("a", 0, 2)) == (409, "conflict")
    team.call("PUT", "/params", params={"w": [5]})
    assert gist(team.send("a", 0, 2)) == (True, 1, "deltas", -2)


@pytest.mark.parametrize(
    ("workers", "message"),
    [
        ({"mode": "sync"}, "sync mode needs count"),
        ({"mode": "ssp", "count": 2}, "ssp mode needs max_lead"),
        ({"mode": "ssp", "count": 2, "max_lead": 0}, "max_lead"),
        ({"mode": "sync", "count": 2, "quorum": 3}, "quorum 3 is more than count 2"),
        ({"mode": "sync", "count": 2, "max_staleness": 1}, "no meaning in sync mode"),
        ({"mode": "sync", "count": 2, "timeout_seconds": 0}, "timeout_seconds"),
        ({"mode": "sync", "count": 2, "qourum": 1}, "quorum'"),
        ({"mode": "sync", "count": 5000}, "max_workers"),
    ],
)
def test_settings_that_could_never_work_are_refused(http, workers, message):
    reply = http.post("/v1/sessions", json={"params": {"w": [0]}, "workers": workers})
    assert reply.is_client_error
    assert message in reply.json()["detail"]

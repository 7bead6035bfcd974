"""JSON as R, MATLAB, JavaScript and YAML write it gives the clean result, or names the cause."""

import pytest
from pytest import approx

from tests.service.calls import RAW, SGD, Session, new_id, ok, refused

CLEAN = {
    "optimizer": {"name": "rmsprop", "lr": 0.01, "centered": True},
    "schedule": {"name": "piecewise", "boundaries": [100000], "values": [0.01, 0.001]},
    "groups": [{"match": ["b"], "name": "adam", "betas": [0.5, 0.75]}],
    "clip": {"norm": 2},
    "accumulate": 100,
    "reduce": "sum",
}
DIALECTS = {
    "R boxes every scalar": {
        "optimizer": {"name": ["rmsprop"], "lr": [0.01], "centered": [True]},
        "schedule": {"name": ["piecewise"], "boundaries": [1e5], "values": [0.01, 0.001]},
        "groups": [{"match": ["b"], "name": ["adam"], "betas": [[0.5], [0.75]]}],
        "clip": {"norm": [2]},
        "accumulate": [100],
        "reduce": ["sum"],
    },
    "MATLAB unboxes every list of one": CLEAN
    | {
        "schedule": {"name": "piecewise", "boundaries": 100000, "values": [0.01, 0.001]},
        "groups": {"match": "b", "name": "adam", "betas": [0.5, 0.75]},
    },
    "YAML leaves exponents as text": CLEAN
    | {
        "optimizer": {"name": "rmsprop", "lr": "1e-2", "centered": True},
        "schedule": {"name": "piecewise", "boundaries": ["1e5"], "values": ["1e-2", "1E-3"]},
        "groups": [{"match": ["b"], "name": "adam", "betas": ["5e-1", ".75"]}],
        "clip": {"norm": "2e0"},
        "accumulate": "1e2",
    },
    "names as the papers spell them": CLEAN
    | {
        "optimizer": {"name": "RMSProp", "lr": 0.01, "centered": True},
        "schedule": CLEAN["schedule"] | {"name": "PIECEWISE"},
        "groups": [{"match": ["b"], "name": "Adam", "betas": [0.5, 0.75]}],
    },
    "null for all that is not set": CLEAN
    | {
        "optimizer": CLEAN["optimizer"] | {"eps": None},
        "groups": [CLEAN["groups"][0] | {"lr": None}],
        "clip": {"norm": 2, "value": None},
        "ema": None,
    },
}
PARAMS = {"w": [1, 2], "b": [3]}


def post(session, route, **body):
    return session.request("POST", route, json=body)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_settings_mean_the_same_on_create_join_patch_and_fork(http, create, dialect):
    settings, clean = DIALECTS[dialect], create(PARAMS, **CLEAN)
    for shown in [
        create(PARAMS, **settings).created,
        create(PARAMS).patch(**settings),
        create(PARAMS).fork(**settings).created,
        ok(http.post("/v1/sessions", json={"id": clean.id, "params": PARAMS, **settings})).json(),
    ]:
        assert {key: shown[key] for key in CLEAN} == {key: clean.created[key] for key in CLEAN}


@pytest.mark.parametrize("name", ["sgd", "SGD", ["sgd"], {"name": ["Sgd"]}], ids=str)
def test_naming_the_same_optimizer_keeps_its_options(create, name):
    assert create(PARAMS, optimizer=SGD).patch(optimizer=name)["lr"] == 0.1


def test_a_rate_from_yaml_under_a_name_from_a_paper(create):
    session = create({"w": [1]}, optimizer={"name": "RMSProp", "lr": "1e-2"})
    assert session.deltas({"w": [1]})["w"].item() == approx(-0.1)


def test_r_creates_steps_and_reports(http):
    id = new_id()
    creation = {
        "id": [id],
        "dtype": ["float64"],
        "optimizer": {"name": ["sgd"], "lr": [0.1]},
        "shapes": [{"name": ["w"], "shape": [1]}, {"name": ["s"], "shape": []}],
        "params": {"w": [1], "s": [1]},
    }
    session = Session(http, ok(http.post("/v1/sessions", json=creation), 201).json())
    fields = {"step": [0], "stamp": [session.created["stamp"]], "loss": [0.5], "weight": [2]}
    ok(post(session, "/step", grads={"s": [2]}, hessian={}, **fields))
    assert session.metric([0.25], report=[0])["step"] == 1
    assert (session.id, session.params()) == (id, {"w": [1], "s": approx(0.8)})
    assert session.history()[0].items() >= {"loss": 0.5, "metric": 0.25}.items()


@pytest.mark.parametrize("shapes", [None, {"w": 1}, {"name": "w", "shape": 1}], ids=str)
def test_matlab_unboxes_a_vector_of_one(http, shapes):
    creation = {"optimizer": SGD, "params": {"w": 1 if shapes else [1]}, "shapes": shapes}
    session = Session(http, ok(http.post("/v1/sessions", json=creation), 201).json())
    ok(post(session, "/step", grads={"w": 2}))
    ok(post(session, "/step", grads={"w": {"indices": 0, "values": 3}}))
    assert session.request("GET", "/params").json()["params"] == {"w": [approx(0.5)]}


@pytest.mark.parametrize(
    "options",
    [
        {"lr": [0.5]},
        {"lr": "5e-1"},
        {"optimizer": {"lr": [0.5]}},
        {"optimizer": {"name": "SGD", "lr": "0.5"}},
        {"groups": [{"lr": [0.25], "weight_decay": [1]}]},
        {"groups": {"lr": 0.5}},
    ],
    ids=str,
)
def test_a_steps_own_options_in_any_dialect(create, options):
    session = create({"w": [1]}, optimizer=SGD, groups=[{"match": ["w"]}])
    assert session.deltas({"w": [1]}, **options)["w"].item() == -0.5


@pytest.mark.parametrize(
    "query",
    [
        "step=0&lr=5e-01",
        "step=0e+00&lr=0.05e+1",
        "step=0.0&lr=.5&weight=1e%2B05",
        "lr=5E-1&loss=Inf&",
    ],
)
def test_numbers_in_a_query_string_as_each_language_prints_them(create, query):
    session = create({"w": [1]}, optimizer=SGD)
    body = session.body("grads", {"w": [1]}, RAW)
    response = session.request(
        "POST", f"/step?{query}", content=body, headers={"content-type": RAW}
    )
    assert session.read(response)["deltas"]["w"].item() == -0.5


@pytest.mark.parametrize("nothing", [None, {}, []], ids=["null", "R", "MATLAB"])
def test_an_empty_value_is_an_absent_one(create, nothing):
    settings = dict.fromkeys(
        ["schedule", "groups", "ema", "workers", "wire", "ttl_seconds"], nothing
    )
    session = create({"w": [1]}, optimizer=SGD, **settings)
    fields = dict.fromkeys(["step", "loss", "weight", "hessian", "lr"], nothing)
    assert session.deltas({"w": [1]}, **fields)["w"].item() == -0.1


def test_a_typed_array_is_told_array_from_wherever_it_comes(http, create):
    session, typed = create({"w": [1, 1]}), {"0": 1, "1": 0}
    with session.unchanged():
        for response in [
            post(session, "/step", grads={"w": typed}),
            post(session, "/step", grads={"w": [typed]}),
            post(session, "/step", grads={"w": {"indices": typed, "values": [1, 1]}}),
            post(session, "/step", grads={"w": {"indices": [0, 1], "values": typed}}),
            post(session, "/step", grads={"w": [1, 1]}, hessian=[typed, typed]),
            session.request("PUT", "/params", json={"params": {"w": typed}}),
            http.post("/v1/sessions", json={"params": {"w": typed}}),
        ]:
            refused(response, 422, "Array.from")


def test_javascripts_null_for_a_nan_loss_is_a_divergence(create):
    session = create({"w": [1]}, optimizer="sgd", schedule="hunt")
    session.step({"w": [1]}, loss=1)
    assert session.step({"w": [1]}, loss=None)["restarted"]


@pytest.mark.parametrize("cut_off", [["1 2", "3 4"], "System.Object[]"])
def test_rows_that_powershell_turned_into_text(create, cut_off):
    session = create(shapes={"w": [2, 2]})
    refused(post(session, "/step", grads={"w": cut_off}), 422, "'w'", "-Depth")


def test_an_empty_object_may_be_javascripts_buffer_or_rs_null_so_it_is_refused(create):
    session = create({"w": [1], "b": [1]})
    with session.unchanged():
        refused(post(session, "/step", grads={"w": {}, "b": 1}), 422, "'w'", "ArrayBuffer", "NULL")


def test_a_stamp_that_javascript_left_undefined_is_not_taken_for_lost_data(create):
    refused(create({"w": [1]}).send({"w": [1]}, step=0, stamp="undefined"), 422, "stamp")


def test_javascripts_nan_is_a_metric_that_does_not_improve(create):
    schedule = {"name": "plateau", "patience": 0}
    assert create({"w": [1]}, optimizer=SGD, schedule=schedule).metric(None)["lr"] == approx(0.01)


@pytest.mark.parametrize(
    ("optimizer", "meant"), [("adma", "adam"), ({"name": "sgd", "learning_rate": 1}, "lr")]
)
def test_swapped_letters_and_kerass_rate_get_the_right_suggestion(http, optimizer, meant):
    creation = {"params": {"w": [1]}, "optimizer": optimizer}
    refused(http.post("/v1/sessions", json=creation), 422, f"did you mean '{meant}'?")


def test_a_mode_ignores_case(create):
    assert create({"w": [1]}, workers={"mode": "ASYNC"}).created["mode"] == "async"

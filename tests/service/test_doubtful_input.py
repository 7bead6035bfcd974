"""Input that could be misread gives the right result, or a refusal that names the cause."""

import json
import subprocess

import numpy as np
import pytest
import safetensors.numpy
from pytest import approx

from tests.service.calls import RAW, SAFETENSORS, SGD, Session, new_id, ok, open_file, refused

GRADS = {"w": [1, 0]}


class TestHessians:
    @pytest.fixture
    def newton(self, create):
        return create({"w": [0, 0]}, optimizer="newton")

    @pytest.mark.parametrize(
        ("hessian", "cause"),
        [
            ([[4, 3], [0, 4]], "both triangles"),
            ([[4, 0], [3, 4]], "both triangles"),
            ([[4, 0.01], [0, 4]], "both triangles"),
            ([[1e8, 3], [0, 1e-6]], "both triangles"),
            ([[4, 3], [-2, 4]], "transpose"),  # What LAPACK left in the triangle that it ignores.
            ([[0, 1], [2, 0]], "transpose"),
        ],
    )
    def test_one_that_is_not_symmetric_is_refused(self, newton, hessian, cause):
        with newton.unchanged():
            refused(newton.send(GRADS, hessian=hessian), 422, "symmetric", "[0, 1]", cause)

    @pytest.mark.parametrize(
        ("hessian", "expected"),
        [([[4, 3.001], [2.999, 4]], [-4 / 7, 3 / 7]), ([[4, 1e-9], [0, 4]], [-1 / 4, 0])],
    )
    def test_the_error_of_finite_differences_passes(self, newton, hessian, expected):
        assert newton.deltas(GRADS, hessian=hessian)["w"] == approx(expected, abs=1e-9)

    def test_a_rule_that_would_ignore_one_refuses_it(self, create):
        session = create({"w": [0, 0]}, optimizer=SGD)
        with session.unchanged():
            refused(session.send(GRADS, hessian=[[1, 0], [0, 1]]), 422, "sgd", "hessian")
            refused(session.send(GRADS | {"__hessian__": np.eye(2)}, SAFETENSORS), 422, "hessian")


class TestStalenessScaling:
    @pytest.mark.parametrize(("weight", "reduce"), [(1, "mean"), (2, "mean"), (2, "sum")])
    def test_it_shortens_newtons_step(self, create, weight, reduce):
        workers = {"mode": "async", "staleness_scaling": "inverse"}
        session = create({"w": [0]}, optimizer="newton", workers=workers, reduce=reduce)
        fields = {"hessian": [[2]], "step": 0, "weight": weight}
        moves = [session.step({"w": [8]}, worker=name, **fields)["params"]["w"] for name in "ab"]
        assert np.ravel(moves).tolist() == [-4, -6]

    def test_a_rule_that_reads_only_signs_refuses_it(self, http, create):
        workers = {"mode": "async", "staleness_scaling": "inverse"}
        body = {"params": GRADS, "optimizer": "rprop", "workers": workers}
        refused(http.post("/v1/sessions", json=body), 422, "staleness_scaling", "rprop")
        session = create(GRADS, workers=workers)
        refused(session.request("PATCH", json={"optimizer": "rprop"}), 422, "staleness_scaling")


class TestGroups:
    PARAMS = {"fc.weight": [1], "fc.bias": [1]}  # noqa: RUF012

    @pytest.mark.parametrize("match", [["*.bais"], ["fc.bais"], ["*.weight", "*.bais"], ["bias"]])
    def test_a_pattern_that_matches_nothing_is_refused(self, http, create, match):
        groups = {"groups": [{"match": []}, {"match": match, "weight_decay": 0}]}
        session = create(self.PARAMS)
        for response in [
            http.post("/v1/sessions", json={"params": self.PARAMS} | groups),
            session.request("PATCH", json=groups),
            session.request("POST", "/fork", json=groups),
        ]:
            refused(response, 422, "groups.1", match[-1], "matches no tensor")

    def test_so_is_a_group_that_a_broader_one_has_emptied(self, http, create):
        groups = [{"match": ["*"], "lr": 1}, {"match": ["*.bias"], "weight_decay": 0}]
        response = http.post("/v1/sessions", json={"params": self.PARAMS, "groups": groups})
        refused(response, 422, "groups.1", "narrower group first")
        create(self.PARAMS, groups=groups[::-1])
        twice = {"params": self.PARAMS, "groups": [{"match": "*.bias", "lr": 1}, groups[1]]}
        refused(http.post("/v1/sessions", json=twice), 422, "groups.1", "merge")

    def test_a_session_that_has_one_goes_on(self, http, create):
        groups = [{"match": ["*.bais"], "weight_decay": 0}]
        arrays, metadata = open_file(create(self.PARAMS, optimizer=SGD).checkpoint())
        settings = json.dumps(json.loads(metadata["settings"]) | {"groups": groups})
        file = safetensors.numpy.save(arrays, {"gradwire_format": "1", "settings": settings})
        session = Session.restore(http, file)
        creation = {"id": session.id, "params": self.PARAMS, "optimizer": SGD, "groups": groups}
        ok(http.post("/v1/sessions", json=creation))
        session.patch(groups=[*groups, {"match": ["*.bias"], "lr": 1}])
        assert session.fork().deltas(self.PARAMS) == {"fc.weight": -0.1, "fc.bias": -1}


@pytest.mark.parametrize("buffer", [np.array(7), np.array(7, np.uint8), np.array(True)], ids=repr)
def test_a_counter_or_a_mask_is_not_taken_for_a_parameter(create, buffer):
    session = create(shapes={"w": [1], "num_batches_tracked": []})
    response = session.send_params({"w": np.ones(1), "num_batches_tracked": buffer}, SAFETENSORS)
    refused(response, 422, "'num_batches_tracked'", buffer.dtype.name)


@pytest.mark.parametrize("name", ["bn.running_var", "bn/moving_variance", "batch_stats.bn.var"])
def test_a_variance_is_not_rounded_below_zero(create, name):
    params, groups = {"w": [0], name: [0.005]}, [{"match": [name], "average": True}]
    session, grads = create(params, wire="int8", groups=groups), {"w": [1], name: [0.004]}
    refused(session.send(grads, RAW), 422, name, "below zero")
    assert session.step({"w": [1]}, RAW)["applied"]
    assert session.deltas(grads, SAFETENSORS)[name] == [-0.004]


@pytest.mark.parametrize("shapes", [{"s": {}}, [{"name": "s", "shape": {}}]], ids=["map", "list"])
def test_luas_empty_table_is_an_empty_list_where_one_is_needed(create, shapes):
    session = create(shapes=shapes, optimizer=SGD, groups=[{"match": {}}])
    assert (session.shapes, session.deltas({"s": 1})) == ({"s": ()}, {"s": -0.1})


def test_a_name_in_another_encoding_is_not_taken_for_anothers(create):
    session = create({"w": [0]}, workers={"mode": "sync", "count": 2, "timeout_seconds": 0.01})
    raw = {"content": np.ones(1).tobytes(), "headers": {"content-type": RAW}}
    with session.unchanged():
        refused(session.request("POST", "/step?step=0&worker=ren%E9", **raw), 422, "UTF-8")
        refused(session.request("DELETE", "/workers/ren%E9"), 422, "UTF-8")


@pytest.mark.slow
@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize(
    ("route", "kind"),
    [
        *(("step", kind) for kind in (RAW, SAFETENSORS)),
        *(("params", kind) for kind in (RAW, SAFETENSORS)),
        ("checkpoint?replace=true", SAFETENSORS),
    ],
)
def test_a_file_that_curl_has_damaged_gets_a_hint(service, create, tmp_path, route, kind, labelled):
    tensors = {"w": np.frombuffer(b"\x01\n\x02\r\x03\x00\xf0?" * 4, np.float64)}
    session = create(tensors)
    is_checkpoint = route.startswith("checkpoint")
    file = tmp_path / new_id()
    file.write_bytes(session.checkpoint() if is_checkpoint else session.body("x", tensors, kind))
    url, method = f"{service.url}/v1/sessions/{session.id}/{route}", "PUT"
    if route == "step":
        url, method = f"{url}?step=0", "POST"
    header = ["-H", f"Content-Type: {kind}"] * labelled
    command = ["curl", "-s", "--noproxy", "*", "-X", method, *header, "-d", f"@{file}", url]
    with session.unchanged():
        reply = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert "--data-binary" in reply["detail"]

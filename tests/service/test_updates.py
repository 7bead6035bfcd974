"""Groups, clipping, a step's own options, accumulation and Hessians."""

import numpy as np
import pytest
import torch
from pytest import approx

from tests.service.calls import (
    ADAMW,
    JSON,
    SAFETENSORS,
    SGD,
    bits,
    follow,
    random_tensors,
    refused,
)

SHAPES = {"fc.weight": (4, 3), "fc.bias": (4,), "head": (5,)}
ONES = {"a": [1], "b": [1], "c": [1]}


def each(deltas):
    return approx([deltas[name].item() for name in sorted(deltas)])


@pytest.mark.parametrize("clip", [{"value": 0.5}, {"norm": 2}, {"value": 0.8, "norm": 2}], ids=str)
def test_groups_schedule_clipping_and_accumulation_match_torch(create, dtype, clip):
    params = random_tensors(SHAPES, dtype, 0)
    groups = [{"match": ["*.bias"], "weight_decay": 0}, {"match": ["head"], "lr": 0.03}]
    # Adam with a small eps would hide the scale of a gradient.
    optimizer, schedule = ADAMW | {"eps": 0.5}, {"name": "exponential", "steps": 1, "factor": 0.9}
    session = create(
        params,
        dtype=dtype,
        optimizer=optimizer,
        schedule=schedule,
        groups=groups,
        clip=clip,
        accumulate=2,
    )
    weights = {name: torch.tensor(array) for name, array in params.items()}
    own = [{}, {"weight_decay": 0}, {"lr": 0.03}]
    by_group = [
        {"params": [w], **options} for w, options in zip(weights.values(), own, strict=True)
    ]
    oracle = torch.optim.AdamW(by_group, lr=0.01, weight_decay=0.1, eps=0.5)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(oracle, 0.9)
    tolerance = 4e-6 if dtype == "float32" else 1e-12
    for update in range(12):
        halves = [session.random(2 * update + n + 1, scale=0.2 + update % 3) for n in range(2)]
        for grads, weight in zip(halves, (1, 3), strict=True):
            reply = session.step(grads, SAFETENSORS, weight=weight)
            params = follow(params, reply)
        for name, weight in weights.items():
            weight.grad = torch.tensor(0.25 * halves[0][name] + 0.75 * halves[1][name])
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in weights.values()])
        assert reply["grad_norm"] == approx(norm.item(), rel=tolerance)
        assert reply["lr"] == approx(scheduler.get_last_lr()[0])
        if "value" in clip:
            torch.nn.utils.clip_grad_value_(weights.values(), clip["value"])
        if "norm" in clip:
            torch.nn.utils.clip_grad_norm_(weights.values(), clip["norm"])
        oracle.step()
        scheduler.step()
    assert bits(params) == bits(session.params())
    for name, weight in weights.items():
        assert params[name] == approx(weight.numpy(), abs=tolerance)


def test_a_buffer_is_outside_clip_decay_schedule_and_sum(create, encoding):
    session = create(
        {"a": [0], "buffer": [7]},
        optimizer=SGD | {"weight_decay": 0.5},
        schedule={"name": "constant", "warmup_steps": 2},
        groups=[{"match": ["buffer"], "average": True}],
        clip={"value": 3, "norm": 2},
        accumulate=2,
        reduce="sum",
    )
    session.step({"a": [1], "buffer": [10]}, encoding)
    reply = session.step({"a": [3], "buffer": [30]}, encoding)
    assert (each(reply["deltas"]), reply["grad_norm"]) == ([-0.1, -20], 4)


def test_a_group_with_another_optimizer_has_that_ones_defaults(create):
    groups = [{"match": ["b"], "name": "adam"}, {"match": ["c"], "momentum": 0.5}]
    session = create(ONES, optimizer=SGD | {"weight_decay": 2}, groups=groups)
    assert each(session.deltas(ONES)) == [-0.3, -0.001, -0.3]


def test_a_name_with_brackets_matches_itself_alone(create):
    params = {"w0": [1], "w[0]": [1]}
    session = create(params, optimizer=SGD, groups=[{"match": ["w[0]"], "lr": 0.5}])
    assert each(session.deltas(params)) == [-0.1, -0.5]


def test_a_huge_gradient_is_clipped_and_not_refused(create, encoding, dtype):
    session = create({"a": [0], "b": [0]}, dtype=dtype, optimizer=SGD, clip={"norm": 1})
    unit = 1e30 if dtype == "float32" else 1e200
    assert each(session.deltas({"a": [3 * unit], "b": [4 * unit]}, encoding)) == [-0.06, -0.08]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [-0.2, -0.05, -0.05]),
        ({"lr": 0.7}, [-0.2, -0.7, -0.7]),
        ({"lr": 0}, [-0.2, 0, 0]),
        ({"optimizer": {"lr": 0.7}}, [-0.2, -0.7, -0.7]),
        ({"optimizer": {"weight_decay": 1}}, [-0.4, -0.1, -0.1]),
        ({"optimizer": {"maximize": True}}, [0.2, 0.05, 0.05]),
        ({"groups": [{"lr": 0.6}, {}]}, [-0.6, -0.05, -0.05]),
        ({"lr": 0.7, "groups": [{}, {"weight_decay": 1}]}, [-0.2, -1.4, -0.7]),
    ],
    ids=str,
)
def test_a_steps_own_options_hold_for_that_step_only(create, encoding, options, expected):
    groups = [{"match": ["a"], "lr": 0.4}, {"match": ["b"]}]
    session = create(
        ONES, optimizer=SGD, groups=groups, schedule={"name": "constant", "warmup_steps": 2}
    )
    assert each(session.deltas(ONES, encoding, **options)) == expected
    assert each(session.deltas(ONES, encoding)) == [-0.4, -0.1, -0.1]


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (ADAMW, {"betas": [0.5, 0.6], "eps": 0.1}),
        (ADAMW, {"decoupled_weight_decay": False}),
        (SGD | {"momentum": 0.9}, {"momentum": 0.5, "nesterov": True}),
        ({"name": "rmsprop", "eps": 0.1}, {"eps_inside_sqrt": True}),
    ],
    ids=str,
)
def test_a_steps_own_options_act_as_a_patch_would(create, optimizer, options):
    session, patched, plain = (create(ONES, optimizer=optimizer) for _ in range(3))
    for twin in (session, patched, plain):
        twin.step(session.random(0))
    patched.patch(optimizer=options)
    grads = session.random(1)
    deltas = bits(session.deltas(grads, optimizer=options))
    assert deltas == bits(patched.deltas(grads)) != bits(plain.deltas(grads))


@pytest.mark.parametrize(
    ("options", "mentions"),
    [
        ({"lr": -1}, ["lr"]),
        ({"lr": "NaN"}, ["lr"]),
        ({"optimizer": {"lr": True}}, ["lr"]),
        ({"groups": [{"lr": True}]}, ["lr"]),
        ({"optimizer": {"weight_decy": 1}}, ["'weight_decay'"]),
        ({"optimizer": {"weight_decay": -1}}, ["weight_decay"]),
        ({"optimizer": {"name": "adam"}}, ["sgd", "PATCH"]),
        ({"optimizer": {"momentum": 0.9}}, ["momentum", "PATCH"]),
        ({"groups": [{}, {}]}, ["groups", "2", "1"]),
        ({"weight_decay": 0.1}, ["weight_decay", '"optimizer"']),
        ({"weight": -1}, ["weight"]),
        ({"step": -1}, ["step"]),
        ({"step": 0.5}, ["step"]),
        ({"los": 1}, ["'loss'"]),
    ],
    ids=str,
)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_bad_field_of_a_step_changes_nothing(create, encoding, accumulate, options, mentions):
    session = create(ONES, optimizer=SGD, groups=[{"match": ["a"]}], accumulate=accumulate)
    with session.unchanged():
        refused(session.send(ONES, encoding, **options), 422, *mentions)


def test_steps_count_gradients_and_updates_count_windows(create, encoding):
    session = create(ONES, optimizer=SGD, accumulate=3)
    replies = [session.step({name: [3]}, encoding, step=n) for n, name in enumerate("aab")]
    assert [(reply["step"], reply["applied"]) for reply in replies] == [
        (1, True),
        (2, True),
        (3, True),
    ]
    assert [each(reply["deltas"]) for reply in replies] == [[0, 0, 0], [0, 0, 0], [-0.2, -0.1, 0]]
    assert session.show().items() >= {"step": 3, "updates": 1}.items()


def test_lowering_accumulate_uses_what_was_gathered(create):
    session = create({"a": [0]}, optimizer=SGD, accumulate=5)
    session.step({"a": [1]})
    session.patch(accumulate=1)
    assert [session.deltas({"a": [3]})["a"].item() for _ in range(2)] == approx([-0.2, -0.3])


def test_a_window_without_weight_is_dropped(create, encoding):
    session = create({"a": [0]}, optimizer=SGD)
    reply = session.step({"a": [1]}, encoding, weight=0)
    assert (reply["applied"], each(reply["deltas"])) == (False, [0])
    assert "weight" in reply["reason"]


def test_a_window_whose_sum_overflows_is_dropped_and_the_session_goes_on(create, encoding):
    session = create({"a": [0]}, dtype="float32", optimizer=SGD, accumulate=2, reduce="sum")
    assert session.step({"a": [3e38]}, encoding)["applied"]
    reply = session.step({"a": [3e38]}, encoding)
    assert (reply["applied"], reply["step"], each(reply["deltas"])) == (False, 2, [0])
    assert "'a'" in reply["reason"]
    assert [session.deltas({"a": [1]}, encoding)["a"].item() for _ in range(2)] == approx([0, -0.2])


@pytest.mark.parametrize("encoding", [JSON, SAFETENSORS])
class TestNewton:
    @staticmethod
    def send(session, encoding, grads, hessian):
        if encoding == JSON:
            return session.send(grads, hessian=hessian)
        return session.send(grads | {"__hessian__": hessian}, SAFETENSORS)

    def test_one_step_solves_a_quadratic_over_two_tensors(self, create, encoding):
        session = create({"b": [1], "a": [1]}, optimizer="newton")
        response = self.send(session, encoding, {"a": [4], "b": [103]}, [[100, 3], [3, 1]])
        assert each(session.read(response)["deltas"]) == [-1, -1]

    def test_l2_adds_to_the_gradient_and_the_hessian(self, create, encoding):
        session = create({"a": [1]}, optimizer={"name": "newton", "weight_decay": 0.3})
        assert each(
            session.read(self.send(session, encoding, {"a": [0.1]}, [[0.1]]))["deltas"]
        ) == [-1]

    def test_negative_curvature_is_damped_until_the_step_goes_downhill(self, create, encoding):
        session = create({"a": [1]}, optimizer="newton")
        reply = session.read(self.send(session, encoding, {"a": [1]}, [[-2]]))
        assert reply["damping"] > 2
        assert each(reply["deltas"]) == [-1 / (reply["damping"] - 2)]

    def test_the_hessian_must_be_there_square_and_finite(self, create, encoding):
        session, grads = create({"a": [1, 1]}, optimizer="newton"), {"a": [1, 1]}
        with session.unchanged():
            refused(session.send(grads, encoding), 422, "hessian")
            for hessian in ([[1, 0]], [[1, 0], [0, np.nan]]):
                refused(self.send(session, encoding, grads, hessian), 422, "hessian")


def test_the_hunt_restarts_at_a_lower_rate_when_a_probe_diverges(create, encoding):
    session = create({"a": [1]}, optimizer="sgd", schedule="hunt")
    assert each(session.deltas({"a": [1]}, encoding, loss=0.5)) == [-10]
    reply = session.step({"a": [np.nan]}, encoding, loss="NaN")
    assert (reply["restarted"], reply["step"], each(reply["params"])) == (True, 2, [1])
    assert each(session.deltas({"a": [1]}, encoding, loss=0.5, step=2)) == [-10 / 3]

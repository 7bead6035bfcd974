"""Small updates that can be worked out on paper, in every encoding."""

from math import sqrt

import pytest
from pytest import approx

from tests.service.calls import SGD, ok, refused


def rule(name, **options):
    return {"optimizer": {"name": name, "lr": 0.1, **options}}


def scheduled(name, **options):
    return {"optimizer": SGD, "schedule": {"name": name, **options}}


# Settings, then the gradients of one weight that starts at 1, then its deltas.
RUNS = {
    "momentum": (rule("momentum"), [1, 1, 1], [-0.1, -0.19, -0.271]),
    "dampening": (rule("sgd", momentum=0.9, dampening=0.5), [1, 1], [-0.1, -0.14]),
    "moving average": (
        rule("sgd", momentum=0.9, dampening=0.9, dampen_first_step=True),
        [1, 1],
        [-0.01, -0.019],
    ),
    "nesterov": (rule("nesterov"), [1, 0.81], [-0.19, -0.2349]),
    "rmsprop": (rule("rmsprop", eps=0.01), [1], [-0.1 / (sqrt(0.01) + 0.01)]),
    "rmsprop, textbook": (
        rule("rmsprop", eps=0.01, eps_inside_sqrt=True),
        [1],
        [-0.1 / sqrt(0.01 + 0.01)],
    ),
    "rmsprop, short memory": (
        rule("rmsprop", alpha=0.5),
        [4, 1, 1],
        [-0.4 / sqrt(8), -0.1 / sqrt(4.5), -0.1 / sqrt(2.75)],
    ),
    "adagrad, textbook": (
        rule("adagrad", eps=1, eps_inside_sqrt=True),
        [1, 1],
        [-0.1 / sqrt(2), -0.1 / sqrt(3)],
    ),
    "adam": (rule("adam"), [1, -3, 0.5], [-0.1, 0.049418983, 0.027749819]),
    "adam, L2": (rule("adam", weight_decay=0.1), [0], [-0.1]),
    "adamw, decay": (rule("adamw", weight_decay=0.1), [0], [-0.01]),
    "adamw, decay set to zero": (rule("adamw", weight_decay=0), [0], [0]),
    "first group": (
        rule("sgd") | {"groups": [{"match": ["w"], "lr": 0.5}, {"match": ["*"], "lr": 0.9}]},
        [1],
        [-0.5],
    ),
    "power": (scheduled("power", steps=2, power=2), [1] * 3, [-0.1, -0.1 / 2.25, -0.025]),
    "exponential": (scheduled("exponential", steps=2), [1] * 3, [-0.1, -0.1 / sqrt(10), -0.01]),
    "piecewise by epoch": (
        scheduled("piecewise", boundaries=[1], values=[0.1, 0.001], steps_per_epoch=2),
        [1] * 3,
        [-0.1, -0.1, -0.001],
    ),
    "warm-up": (
        scheduled("constant", warmup_steps=4),
        [1] * 5,
        [-0.025, -0.05, -0.075, -0.1, -0.1],
    ),
    "schedule by update": (
        scheduled("exponential", steps=1) | {"accumulate": 2},
        [1] * 4,
        [0, -0.1, 0, -0.01],
    ),
}


def delta(session, gradient, encoding, **fields):
    return session.deltas({"w": [gradient]}, encoding, **fields)["w"].item()


def listed(tensors):
    return {name: approx(array.tolist()) for name, array in tensors.items()}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_of_one_weight(create, encoding, name):
    settings, gradients, expected = RUNS[name]
    session = create({"w": [1]}, **settings)
    assert [delta(session, gradient, encoding) for gradient in gradients] == approx(expected)


@pytest.mark.parametrize(
    ("settings", "expected"), [(rule("momentum"), -0.1), (rule("sgd", momentum=0.9), -0.019)]
)
def test_only_torchs_momentum_scales_its_velocity_by_a_new_rate(
    create, encoding, settings, expected
):
    session = create({"w": [1]}, **settings)
    assert delta(session, 1, encoding) == approx(-0.1)
    session.patch(optimizer={"lr": 0.01})
    assert delta(session, 1, encoding) == approx(expected)


def test_nesterovs_eval_view_is_behind_its_look_ahead(create, encoding):
    session = create({"w": [1]}, **rule("nesterov"))
    for gradient in (1, 0.81):
        delta(session, gradient, encoding)
    assert listed(session.params(encoding)) == {"w": [0.5751]}
    assert listed(session.params(encoding, view="eval")) == {"w": [0.729]}


def test_zero_over_zero_is_no_update(create, encoding, dtype):
    session = create({"w": [1, 1]}, dtype=dtype, **rule("adam", eps=0))
    assert listed(session.deltas({"w": [0, 2]}, encoding)) == {"w": [0, -0.1]}


def test_a_buffer_moves_by_minus_its_gradient(create, encoding):
    groups = [{"match": ["*.running_*"], "average": True}]
    session = create({"w": [1], "bn.running_var": [1]}, groups=groups, **rule("adam"))
    deltas = session.deltas({"w": [2], "bn.running_var": [0.25]}, encoding)
    assert listed(deltas) == {"w": [-0.1], "bn.running_var": [-0.25]}


def test_a_group_turns_decay_off_for_biases(create, encoding):
    settings = rule("adamw", weight_decay=0.1) | {
        "groups": [{"match": ["*.bias"], "weight_decay": 0}]
    }
    session = create({"fc.weight": [1], "fc.bias": [1]}, **settings)
    deltas = session.deltas({"fc.weight": [0], "fc.bias": [0]}, encoding)
    assert listed(deltas) == {"fc.weight": [-0.01], "fc.bias": [0]}


def test_zeros_decay_and_an_absent_gradient_does_not(create, encoding):
    session = create({"a": [1], "b": [1]}, **rule("adamw", weight_decay=0.1))
    assert listed(session.deltas({"a": [0]}, encoding)) == {"a": [-0.01], "b": [0]}
    assert listed(session.deltas({"a": None, "b": [0]})) == {"a": [0], "b": [-0.01]}


def test_a_tensors_bias_correction_counts_only_its_own_gradients(create, encoding):
    session = create({"a": [1], "b": [1]}, **rule("adam"))
    for _ in range(2):
        session.step({"a": [1]}, encoding)
    assert session.deltas({"a": [1], "b": [1]}, encoding)["b"].item() == approx(-0.1)


def test_decay_waits_for_the_parameters(create, encoding):
    session = create(shapes={"w": [1]}, **rule("adamw", weight_decay=0.1))
    with session.unchanged():
        refused(session.send({"w": [1]}, encoding), 409, "PUT", "params")
    ok(session.send_params({"w": [10]}, encoding))
    assert delta(session, 0, encoding) == approx(-0.1)


def test_clipping_is_over_all_tensors_and_leaves_zeros_alone(create, encoding):
    session = create({"a": [1], "b": [1]}, optimizer=SGD, clip={"norm": 1})
    reply = session.step({"a": [3], "b": [4]}, encoding)
    assert (listed(reply["deltas"]), reply["grad_norm"]) == ({"a": [-0.06], "b": [-0.08]}, 5)
    assert listed(session.deltas({"a": [0], "b": [0]}, encoding)) == {"a": [0], "b": [0]}


@pytest.mark.parametrize(("reduce", "expected"), [("mean", -0.4), ("sum", -1.6)])
def test_accumulated_gradients_are_weighted(create, encoding, reduce, expected):
    session = create({"w": [1]}, optimizer=SGD, accumulate=2, reduce=reduce)
    assert delta(session, 1, encoding, step=0, weight=1) == 0
    assert delta(session, 5, encoding, step=1, weight=3) == approx(expected)


def test_plateau_cuts_when_a_negative_metric_stalls(create, encoding):
    session = create({"w": [1]}, **scheduled("plateau", patience=2, factor=0.1))
    assert [session.metric(-1)["lr"] for _ in range(7)] == approx([0.1] * 3 + [0.01] * 3 + [0.001])
    assert delta(session, 1, encoding) == approx(-0.001)

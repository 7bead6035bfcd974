"""Rounds on a torch module."""

import copy

import pytest
import torch
from torch import nn

from gradwire import Invalid, LocalRounds
from gradwire.torch import module_model
from tests.local_rounds.models import Net

pytestmark = pytest.mark.slow
HALF = {"lr": 0.5}


def zeros(dtype=torch.float32):
    model = nn.Linear(2, 1, dtype=dtype)
    nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
    return model


def add(model, amount):
    for param in model.parameters():
        if param.requires_grad:
            param.data += amount


def values(model):
    return {value for param in model.parameters() for value in param.flatten().tolist()}


def test_what_is_shared_and_what_is_averaged(client):
    model = Net()
    model.register_buffer("center", torch.zeros(2))
    model.register_buffer("turns", torch.ones(2, dtype=torch.complex64))
    model.norm.bias = nn.Parameter(model.conv.bias.data)  # Tied by its memory alone.
    session = LocalRounds(client, model, buffers=["base.bias"]).session
    assert set(session.layout.names) == {*Net.SHARED, "center", "base.bias"} - {"norm.bias"}
    (group,) = session.settings["groups"]
    assert group["average"]
    assert group["match"] == ["base.bias", "*running_mean", "*running_var", "center"]


def test_a_module_joins_a_session_that_was_made_from_views_of_it(client, id):
    first, second = (nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), zeros()) for _ in range(2))
    views = {name: tensor.numpy() for name, tensor in first.state_dict().items()}
    for worker, model in enumerate([views, second]):
        LocalRounds(client, model, id=id, worker=worker, workers={"mode": "async"})
    assert torch.equal(first[0].weight, second[0].weight)


@pytest.mark.parametrize("on_host", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_narrow_model_keeps_outer_steps_too_small_for_it(client, monkeypatch, dtype, on_host):
    monkeypatch.setattr(module_model, "_is_on_host", lambda _: on_host)  # As on a GPU.
    add(model := zeros(dtype), 1)
    rounds = LocalRounds(client, model, optimizer={"lr": 2**-12})
    for _ in range(32):
        add(model, 1)
        rounds.sync()
    assert values(model) == {1 + 2**-7}


def by_vector(model):
    vector = nn.utils.parameters_to_vector(model.parameters())
    nn.utils.vector_to_parameters(vector + 2, model.parameters())


def by_data(model):
    for param in model.parameters():
        param.data = param.data + 2


def by_assigning(model):
    model.load_state_dict({k: v + 2 for k, v in model.state_dict().items()}, assign=True)


def by_converting(model):
    add(model.to(torch.bfloat16), 2)


@pytest.mark.parametrize("train", [by_vector, by_data, by_assigning, by_converting])
def test_rebound_weights_are_followed(client, train):
    rounds = LocalRounds(client, model := zeros(), optimizer=HALF)
    for done in (1, 2):
        train(model)
        rounds.sync()
        assert values(model) == {done}


@pytest.mark.parametrize("way", ["pull", "load"])
def test_sampled_clients_send_only_their_own_progress(client, id, way):
    models, workers = [zeros(), zeros()], {"mode": "async"}
    team = [LocalRounds(client, m, id=id, worker=n, workers=workers) for n, m in enumerate(models)]
    for done in range(1, 5):
        rounds, model = team[done % 2], models[done % 2]
        rounds.pull() if way == "pull" else rounds.session.load(model)
        add(model, 1)
        rounds.sync()
        assert values(model) == {done}


def test_another_module_can_be_loaded_in_the_middle_of_a_round(client):
    add(model := zeros(), 1)
    rounds, other = LocalRounds(client, model), zeros(torch.bfloat16).requires_grad_(False)
    other.register_buffer("unshared", torch.zeros(1))
    add(model, 2)
    rounds.session.load(other)
    rounds.sync()
    assert (values(other), values(model)) == ({1}, {3})
    rounds.session.set_params(other)
    rounds.pull()
    assert values(model) == {1}


def test_the_outer_momentum_does_not_move_a_weight_that_has_been_frozen(client):
    rounds = LocalRounds(client, model := zeros(), "diloco")
    add(model, 1)
    rounds.sync()
    before = copy.deepcopy(model)
    model.bias.requires_grad_(False)
    add(model, 1)
    rounds.sync()
    assert model.bias == before.bias
    assert (model.weight > before.weight).all()


def test_tensors_that_come_untied_are_kept_equal_until_training_parts_them(client):
    model = nn.Sequential(zeros(), zeros())
    model[1].weight = model[0].weight
    rounds = LocalRounds(client, model, optimizer=HALF)
    by_assigning(model)
    rounds.sync()
    assert values(model) == {1}
    model[1].weight.data += 1
    with pytest.raises(Invalid, match=r"'1\.weight' was tied to '0\.weight'"):
        rounds.sync()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.base.requires_grad_(), r"'base\.bias' trains, but was frozen"),
        (lambda model: model.add_module("new", nn.PReLU()), r"'new\.weight' trains"),
        (lambda model: model.add_module("conv", nn.Conv2d(4, 4, 3)), "now has the shape"),
        (lambda model: model.add_module("norm", nn.Identity()), "no longer has"),
        (lambda model: model.conv.to("meta"), "no values yet"),
    ],
)
def test_a_model_that_no_longer_fits_is_refused(client, change, message):
    rounds = LocalRounds(client, model := Net())
    change(model)
    with pytest.raises(Invalid, match=message):
        rounds.sync()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.LazyLinear(2), "no values yet"),
        (lambda: nn.Linear(2, 2, dtype=torch.complex64), "complex64"),
        (nn.ReLU, "no tensor of floats"),
        (lambda: zeros().state_dict(), "pass the module itself"),
    ],
)
def test_a_model_that_cannot_be_shared_is_refused(client, make, message):
    with pytest.raises(Invalid, match=message):
        LocalRounds(client, make())


def test_autograd_refuses_a_graph_from_before_the_outer_step(client):
    rounds = LocalRounds(client, model := zeros())
    loss = (model.weight * model.weight).sum()
    rounds.sync()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()

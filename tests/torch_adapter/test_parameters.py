"""Whatever torch's optimizers accept as parameters and gradients."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradwire import Client, Conflict, Invalid, Unreachable
from gradwire.torch import RemoteOptimizer
from tests.support.ports import free_port
from tests.torch_adapter.twins import (
    ADAMW,
    Twins,
    assert_close,
    assert_same,
    perceptron,
    set_gradients,
    train,
)


def test_it_is_a_torch_optimizer_with_torchs_defaults(client):
    twins = Twins(client, lr=0.1)
    shared = twins.local.defaults.keys() & twins.remote.defaults.keys()
    assert isinstance(twins.remote, torch.optim.Optimizer)
    assert {"lr", "betas", "eps", "weight_decay", "amsgrad", "maximize"} <= shared
    assert all(twins.remote.defaults[key] == twins.local.defaults[key] for key in shared)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("hidden", [5, 40_000])
def test_small_and_large_tensors_follow_torch_and_equal_the_services(client, dtype, hidden):
    twins = Twins(client, perceptron(dtype, hidden=hidden), params=nn.Module.named_parameters)
    twins.step(4)
    twins.check()
    held = {name: torch.tensor(array) for name, array in twins.remote.session().params().items()}
    torch.testing.assert_close(held, dict(twins.model.state_dict()), rtol=0, atol=0)


def test_many_tiny_tensors_of_several_shapes(client):
    def step(model, optimizer):
        set_gradients(model, 0)
        model[5].grad = model[5].grad.t().contiguous().t()
        optimizer.step()

    shapes = [(rows % 4, *row) for rows in range(40) for row in [(), (3,)]]
    shapes += [(), (9000,), (2, 2), (5, 3)]
    twins = Twins(client, nn.ParameterList(torch.randn(shape).double() for shape in shapes))
    twins.both(step)
    twins.step(2)
    twins.check()


def test_groups_have_their_own_options(client):
    def groups(model):
        return [
            {"params": [model[0].weight], "lr": 0.2, "name": "a label"},
            {"params": [], "lr": 0.3},
            {"params": [model[0].bias, model[2].bias], "weight_decay": 0.0, "amsgrad": True},
            {"params": model[2].weight, "betas": (0.5, 0.6), "maximize": True},
        ]

    twins = Twins(client, params=groups)
    twins.step(5)
    twins.check()


def test_names_may_repeat_or_look_like_patterns(client):
    def groups(model):
        first = [("w", model[0].weight), ("w", model[0].bias)]
        return [{"params": first}, {"params": [("*", model[2].weight)], "lr": 0.5}]

    twins = Twins(client, params=groups)
    twins.step(2)
    twins.check()
    assert twins.remote.session().layout.names == ["w", "w.1", "*"]


@pytest.mark.parametrize("id", [None, "grows"])
def test_a_group_added_later_starts_fresh_and_the_rest_go_on(client, id):
    twins = Twins(client, params=lambda model: model[0].parameters())
    twins.remote = RemoteOptimizer(
        twins.model[0].parameters(), "adamw", client=client, id=id, **ADAMW
    )
    twins.step(3)
    twins.remote.session().metric(0.5, "score")  # Only the full history has this.
    before = {session["id"] for session in client.sessions()}
    twins.both(lambda m, o: o.add_param_group({"params": m[2].parameters(), "lr": 0.2}))
    twins.step(3)
    twins.check()
    assert {session["id"] for session in client.sessions()} == before
    scores = [point.get("metrics") for point in twins.remote.session().history()]
    assert scores == [None, None, {"score": 0.5}, None, None, None]


def test_a_named_run_that_added_a_group_is_joined_with_all_its_groups(client):
    def groups(model):
        return [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.2}]

    def named(groups):
        run = {"id": "joins-with-groups", "resume": True}
        return RemoteOptimizer(groups, "adamw", client=client, **run, **ADAMW)

    model, later = perceptron(), perceptron(seed=1)
    optimizer = named(groups(model)[:1])
    optimizer.add_param_group(groups(model)[1])
    for group in optimizer.param_groups:
        group["lr"] /= 2
    train(model, optimizer, range(2))
    with pytest.raises(Conflict, match="give the constructor those groups"):
        named(groups(later)[:1])
    assert named(groups(later)).catch_up() == 2
    assert_same(later, model)


@pytest.mark.parametrize("settings", [{"wire": "int8"}, {"accumulate": 2}, {"ema": 0.5}])
def test_a_group_can_be_added_whatever_else_the_session_holds(client, settings):
    model = perceptron()
    optimizer = RemoteOptimizer(model[0].parameters(), client=client, **settings)
    train(model, optimizer, range(3))
    optimizer.add_param_group({"params": model[2].parameters()})
    train(model, optimizer, range(3))
    counts = [slots["step"] for slots in optimizer.state_dict()["state"].values()]
    assert counts == ([3, 3, 2, 2] if "accumulate" in settings else [6, 6, 3, 3])


def test_a_list_of_parameters_may_be_edited_in_place(client):
    twins = Twins(client, params=lambda model: model[0].parameters())
    twins.step(2)
    twins.both(lambda model, optimizer: optimizer.param_groups[0]["params"].append(model[2].bias))
    twins.step(2)
    twins.both(lambda _, optimizer: optimizer.param_groups[0]["params"].pop(0))
    twins.step(2)
    twins.check()


def test_a_closure_runs_with_gradients_on_and_its_loss_is_returned_and_recorded(client):
    def step(model, optimizer):
        def closure():
            optimizer.zero_grad()
            loss = model(torch.ones(4, dtype=torch.float64)).square().sum()
            loss.backward()
            return loss

        with torch.no_grad():
            return [optimizer.step(closure).item() for _ in range(3)]

    twins = Twins(client)
    expected, losses = twins.both(step)
    twins.check()
    assert losses == pytest.approx(expected)
    assert [point["loss"] for point in twins.remote.session().history()] == losses


def test_a_parameter_without_a_gradient_is_not_decayed_or_counted(client):
    def step_without(model, optimizer):
        for seed, param in enumerate(model.parameters()):
            set_gradients(model, seed)
            param.grad = None
            optimizer.step()

    twins = Twins(client)
    twins.both(step_without)
    twins.step(2)
    twins.check()


def test_a_step_with_no_gradient_at_all_sends_nothing(watched, proxy):
    optimizer = RemoteOptimizer(perceptron().parameters(), client=watched)
    proxy.requests.clear()
    optimizer.step()
    assert proxy.requests == []


def test_frozen_weights_stay_here_until_they_are_unfrozen(client):
    model = perceptron()
    model[0].requires_grad_(False)
    model.count = nn.Parameter(torch.tensor(3), requires_grad=False)
    twins = Twins(client, model, params=nn.Module.named_parameters)
    twins.step(2)
    assert twins.remote.session().layout.names == ["2.weight", "2.bias"]
    twins.both(lambda model, _: model[0].requires_grad_(True))
    twins.step(2)
    twins.check(rtol=1e-9, atol=0)


def test_tied_weights_are_updated_once(client):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).double()
    model[1].weight = model[0].weight
    twins = Twins(client, model)
    with pytest.warns(UserWarning, match="duplicate"):
        twice = [param for layer in model for param in layer.parameters()]
        twins.remote = RemoteOptimizer(twice, "adamw", client=client, **ADAMW)
    twins.step(3)
    twins.check()


@pytest.mark.parametrize("view", [lambda w: w, torch.t, lambda w: w[1:], lambda w: w[:, 1]])
def test_separate_parameters_on_one_memory_are_refused(client, view):
    memory = torch.zeros(3, 3)
    with pytest.raises(Invalid, match="share memory"):
        RemoteOptimizer([nn.Parameter(memory), nn.Parameter(view(memory))], client=client)


def test_any_memory_format_is_kept(client):
    model = nn.Sequential(nn.Conv2d(3, 4, 2)).double().to(memory_format=torch.channels_last)
    memory = torch.randn(4, 6, dtype=torch.float64)
    model.even, model.odd = nn.Parameter(memory[:, ::2]), nn.Parameter(memory[:, 1::2])
    model.transposed = nn.Parameter(memory.clone().t())
    model.scalar, model.empty = nn.Parameter(memory.sum()), nn.Parameter(memory[:0])
    strides = [param.stride() for param in model.parameters()]
    twins = Twins(client, model)
    twins.step(3)
    twins.check()
    assert [param.stride() for param in model.parameters()] == strides


def test_a_gradient_may_be_strided_or_part_of_a_graph_and_is_left_alone(client):
    def step(model, optimizer):
        set_gradients(model, 0)
        for layer in model[::2]:
            layer.weight.grad = layer.weight.grad.t().contiguous().t().requires_grad_()
        before = [param.grad.clone() for param in model.parameters()]
        optimizer.step()
        torch.testing.assert_close([param.grad for param in model.parameters()], before)

    twins = Twins(client, perceptron(hidden=2500))
    twins.both(step)
    twins.check()


def test_autograd_notices_that_a_step_changed_the_weights(client):
    model = perceptron()
    optimizer = RemoteOptimizer(model.parameters(), client=client)
    loss = model(torch.ones(4, dtype=torch.float64)).sum()
    loss.backward(retain_graph=True)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_global_hooks_and_the_profiler_see_a_step(client):
    model, seen = perceptron(), []
    optimizer = RemoteOptimizer(model.parameters(), client=client)
    with register_optimizer_step_pre_hook(lambda stepped, *_: seen.append(stepped)):
        train(model, optimizer, [0])
    with torch.autograd.profiler.profile() as profile:
        train(model, optimizer, [1])
    assert seen == [optimizer]
    assert "Optimizer.step#RemoteOptimizer.step" in {each.name for each in profile.function_events}


def test_a_gradient_that_is_not_finite_changes_nothing(client):
    twins = Twins(client, params=nn.Module.named_parameters)
    twins.step()
    before = copy.deepcopy(twins.model)
    twins.model[2].bias.grad[0] = torch.nan
    with pytest.raises(Invalid, match=r"2\.bias"):
        twins.remote.step()
    assert_same(twins.model, before)
    twins.step()
    twins.check()


def test_a_lossy_wire_keeps_the_services_bits(client):
    model, exact = perceptron(torch.float32), Twins(client, perceptron(torch.float32))
    optimizer = RemoteOptimizer(
        model.named_parameters(), "adamw", client=client, wire="bfloat16", **ADAMW
    )
    train(model, optimizer, range(4))
    exact.step(4)
    assert_close(model, exact.model, rtol=0, atol=2e-3)
    assert (optimizer.session().params()["2.weight"] == model[2].weight.detach().numpy()).all()


def test_the_sessions_settings_pass_through(client):
    model, expected = perceptron(), perceptron()
    optimizer = RemoteOptimizer(
        model.parameters(), "sgd", client=client, lr=1, clip={"value": 0.1}, fused=True
    )
    train(model, optimizer, [0])
    set_gradients(expected, 0)
    nn.utils.clip_grad_value_(expected.parameters(), 0.1)
    torch.optim.SGD(expected.parameters(), lr=1).step()
    assert_close(model, expected)
    assert optimizer.last.applied


def test_newton_takes_a_hessian(client):
    point = torch.tensor([1.0, 2.0], dtype=torch.float64, requires_grad=True)
    hessian = torch.tensor([[2.0, 1.0], [1.0, 3.0]], dtype=torch.float64)
    (point @ hessian @ point / 2).backward()
    RemoteOptimizer([point], "newton", client=client).step(hessian=hessian)
    assert point.abs().max() < 1e-12


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"optimizer": "adamv"}, Invalid, "did you mean"),
        ({"optimizer": torch.optim.Adam}, TypeError, "Name the optimizer"),
        ({"weight_decai": 0.1}, TypeError, "did you mean 'weight_decay'"),
        ({"lr": -1}, ValueError, "lr"),
        ({"differentiable": True}, Invalid, "differentiable"),
        ({"workers": 2}, Invalid, "same `id`"),
        ({"url": "http://127.0.0.1"}, Invalid, "either `client`"),
    ],
)
def test_bad_arguments_are_named(client, arguments, error, message):
    with pytest.raises(error, match=message):
        RemoteOptimizer(perceptron().parameters(), client=client, **arguments)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.zeros(2, device="meta"), "no values yet"),
        (nn.UninitializedParameter, "no values yet"),
        (lambda: torch.zeros(2, dtype=torch.complex64, requires_grad=True), "complex64"),
        (lambda: torch.eye(2).to_sparse(), "ordinary dense"),
    ],
)
def test_parameters_that_cannot_be_held_are_named(client, make, message):
    with pytest.raises(Invalid, match=f"'odd'.*{message}"):
        RemoteOptimizer([("odd", make())], client=client)


def test_integers_alone_are_refused(client):
    with pytest.raises(Invalid, match="floating-point"):
        RemoteOptimizer([torch.tensor(1)], client=client)


def test_a_missing_service_is_reported_at_once():
    client = Client(f"http://127.0.0.1:{free_port()}", first_patience=0)
    with pytest.raises(Unreachable, match="gradwire serve"):
        RemoteOptimizer(perceptron().parameters(), client=client)

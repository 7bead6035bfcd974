"""Weights that something other than the optimizer changes."""

import pytest
import torch
from torch import nn

from gradwire import Client, Invalid, Unavailable
from gradwire.torch import RemoteOptimizer
from tests.support.proxy import answer, drop_reply, relay
from tests.torch_adapter.twins import ADAMW, Twins, assert_same, perceptron, set_gradients, train


def through_numpy(model):
    model[0].weight.detach().numpy()[-1, -1] += 1


def swapped_rows(model):
    model[0].weight.data[[0, 1]] = model[0].weight.data[[1, 0]]


def new_storage(model):
    model[0].weight.data = model[0].weight.data * 2


def new_strides(model):
    model[0].weight.data = model[0].weight.data.t()


def from_a_vector(model):
    nn.utils.vector_to_parameters(torch.linspace(0, 1, 35).double(), model.parameters())


CHANGES = [
    lambda model: nn.init.constant_(model[2].bias, 3),
    lambda model: model[0].weight.data.neg_(),
    lambda model: model.load_state_dict(perceptron(seed=1, hidden=4).state_dict()),
    nn.Module.share_memory,
    through_numpy,
    swapped_rows,
    new_storage,
    new_strides,
    from_a_vector,
]


@pytest.mark.parametrize("change", CHANGES)
def test_the_result_is_the_local_optimizers(client, change):
    twins = Twins(client, perceptron(hidden=4))
    for _ in range(3):
        twins.both(lambda model, _: change(model))
        twins.step(2)
    twins.check()


@pytest.mark.parametrize("hidden", [100, 40_000])
def test_one_value_in_a_larger_tensor_is_noticed(client, hidden):
    twins = Twins(client, perceptron(hidden=hidden))
    twins.step()
    twins.both(lambda model, _: through_numpy(model))
    twins.step()
    twins.check()


def test_weights_go_up_once_for_each_change(watched, proxy):
    twins = Twins(watched)
    proxy.requests.clear()
    twins.step(2)
    twins.both(lambda model, _: through_numpy(model))
    twins.step(2)
    assert [request.split()[0] for request in proxy.requests] == ["POST"] * 2 + ["PUT"] + [
        "POST"
    ] * 2


def test_a_change_to_a_parameter_without_a_gradient_is_kept(client):
    def change_and_skip(model, optimizer):
        model[0].bias.data.add_(1)
        model[0].bias.grad = None
        optimizer.step()

    twins = Twins(client)
    twins.step()
    twins.both(change_and_skip)
    twins.step()
    twins.check()


def test_a_model_may_be_narrowed_in_the_middle_of_a_run(client):
    model = perceptron(torch.float32)
    optimizer = RemoteOptimizer(model.named_parameters(), client=client)
    train(model, optimizer, [0])
    train(model.bfloat16(), optimizer, [1, 2])
    master = optimizer.state_dict()["state"][0]["master_weight"]
    assert torch.equal(master.bfloat16(), model[0].weight)
    assert not torch.equal(master, model[0].weight.float())


def test_a_model_may_be_widened_or_resized_after_its_optimizer_is_made(client):
    def change(model, _):
        model.double()
        model[2].bias.data = torch.arange(7.0).double()

    twins = Twins(client, perceptron(torch.float32))
    twins.both(change)
    twins.step(2)
    twins.check()


def test_weights_that_are_not_finite_are_refused_until_they_are_mended(client):
    twins = Twins(client, params=nn.Module.named_parameters)
    twins.step()
    twins.model[2].bias.data[0] = torch.inf
    with pytest.raises(Invalid, match=r"2\.bias"):
        twins.remote.step()
    twins.both(lambda model, _: model[2].bias.data.zero_())
    twins.step()
    twins.check()


def test_weights_that_another_caller_puts_reach_the_model(client):
    model, other = perceptron(), perceptron(seed=1)
    optimizer = RemoteOptimizer(model.named_parameters(), client=client)
    train(model, optimizer, [0])
    optimizer.session().set_params({name: t.numpy() for name, t in other.state_dict().items()})
    train(model, optimizer, [1])
    assert_same(model, other)
    assert not optimizer.last.applied


@pytest.mark.parametrize(
    ("fault", "route"), [(drop_reply, "/step"), (answer(503), "/step"), (drop_reply, "/params")]
)
def test_a_step_that_failed_counts_once_when_it_is_repeated(proxy, fault, route):
    twins = Twins(Client(proxy.url, patience=0), **ADAMW)
    twins.step()
    twins.both(lambda model, _: through_numpy(model))
    twins.both(lambda model, _: set_gradients(model, 1))
    proxy.choose = lambda exchange: fault if route in exchange.path else relay
    with pytest.raises(Unavailable):
        twins.remote.step()
    twins.check()
    proxy.choose = lambda _: relay
    twins.step(2)
    twins.check()


def test_saving_finishes_a_step_that_was_interrupted(proxy):
    twins = Twins(Client(proxy.url, patience=0))
    proxy.choose = lambda exchange: drop_reply
    with pytest.raises(Unavailable):
        twins.step()
    proxy.choose = lambda _: relay
    assert twins.remote.state_dict()["state"][0]["step"] == 1
    twins.check()

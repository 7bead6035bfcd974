"""`nn.Embedding(sparse=True)`."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adagrad, SparseAdam

from gradwire.torch import RemoteOptimizer
from tests.support.proxy import relay
from tests.torch_adapter.twins import Twins, assert_same

BATCHES = [[3, 1, 3], [7], [1, 9, 9, 0], [], [3, 7]]


def table(rows=10, **options):
    torch.manual_seed(0)
    return nn.Embedding(rows, 4, sparse=True, dtype=torch.float64, **options)


def look_up(model, optimizer, batches=BATCHES):
    for batch in batches:
        optimizer.zero_grad()
        model(torch.tensor(batch, dtype=torch.int64)).sin().sum().backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (SparseAdam, {"betas": (0.5, 0.7), "eps": 0.01}),
        (Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.2}),
        (SGD, {}),
        (SGD, {"momentum": 0.5}),
    ],
)
def test_rows_move_as_in_torch_and_the_state_goes_both_ways(client, kind, options):
    twins = Twins(client, table(), kind, lr=0.1, **options)
    twins.both(look_up)
    twins.check()
    local, remote = twins.both(lambda _, optimizer: copy.deepcopy(optimizer.state_dict()))
    twins.local.load_state_dict(remote)
    twins.remote.load_state_dict(local)
    twins.both(look_up)
    twins.check()


def test_dense_and_sparse_gradients_go_in_one_step(client):
    twins = Twins(client, nn.Sequential(table(), nn.Linear(4, 2).double()), Adagrad, lr=0.1)
    twins.both(look_up)
    twins.check()


def test_only_the_rows_travel(watched, proxy):
    model, lengths = table(20_000), []
    optimizer = RemoteOptimizer(model.parameters(), client=watched)
    proxy.choose = lambda exchange: lengths.append(exchange.length) or relay
    look_up(model, optimizer)
    assert len(lengths) == len(BATCHES)
    assert max(lengths) < 500


@pytest.mark.parametrize("options", [{}, {"max_norm": 0.5}])
def test_outside_changes_to_any_row_are_kept(client, options):
    twins = Twins(client, table(**options), SparseAdam, lr=0.1)
    twins.both(look_up)
    twins.both(lambda model, _: model.weight.data[5:8].mul_(3))
    twins.both(look_up)
    twins.check()


def test_a_half_table_is_the_rounding_of_a_float32_one(client):
    narrow = table().bfloat16()
    wide = copy.deepcopy(narrow).float()
    for model in (narrow, wide):
        optimizer = RemoteOptimizer(model.parameters(), "adagrad", client=client, lr=0.003)
        for batch in BATCHES * 2:
            optimizer.zero_grad()
            model(torch.tensor(batch, dtype=torch.int64)).sum().backward()
            optimizer.step()
    assert_same(narrow, wide.bfloat16())


def test_a_gradient_that_is_sparse_by_element_is_sent_whole(client):
    def gather(model, optimizer):
        model.weight.gather(1, torch.tensor([[0], [2]]), sparse_grad=True).sum().backward()
        optimizer.step()

    twins = Twins(client, table(), Adagrad, lr=0.1)
    twins.both(gather)
    twins.check()

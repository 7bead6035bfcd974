"""`torch.distributed.checkpoint` and `ZeroRedundancyOptimizer`, which go through the state."""

import copy
import secrets

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import distributed, optim
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer

from gradwire.torch import RemoteOptimizer
from tests.torch_adapter.twins import ADAMW, Twins, assert_close, assert_same, perceptron, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

KINDS = [
    (optim.AdamW, ADAMW),
    (optim.Adam, ADAMW),
    (optim.Adagrad, {"lr": 0.1, "lr_decay": 0.5}),
    (optim.SGD, {"lr": 0.1, "momentum": 0.5}),
    (optim.SGD, {"lr": 0.1}),
]


def state_of(model, optimizer):
    model.zero_grad()
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def save(model, optimizer, folder):
    dcp.save(state_of(model, optimizer), checkpoint_id=folder)


def load(model, optimizer, folder, planner=None):
    dcp.load(state := state_of(model, optimizer), checkpoint_id=folder, planner=planner)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )


@pytest.mark.parametrize(("kind", "options"), KINDS)
def test_a_save_is_no_update_and_gives_torchs_state(client, kind, options):
    twins = Twins(client, kind=kind, **options)
    for _ in range(2):
        local, remote = twins.both(lambda *each: copy.deepcopy(state_of(*each)["optimizer"]))
        torch.testing.assert_close(remote["state"], local["state"])
        assert remote["param_groups"] == local["param_groups"]
        twins.step(2)
    twins.check()
    assert twins.remote.session().info()["updates"] == 4


@pytest.mark.parametrize(("kind", "options"), KINDS)
def test_files_load_both_ways(client, tmp_path, kind, options):
    twins, swapped = (Twins(client, perceptron(seed=s), kind, **options) for s in (0, 1))
    twins.step(3)
    save(twins.local_model, twins.local, tmp_path / "torch")
    save(twins.model, twins.remote, tmp_path / "ours")
    load(swapped.local_model, swapped.local, tmp_path / "ours")
    load(swapped.model, swapped.remote, tmp_path / "torch")
    swapped.steps = twins.steps
    for each in (twins, swapped):
        each.step(2)
    swapped.check()
    assert_close(swapped.model, twins.local_model)


@pytest.mark.parametrize("resume", [None, True, False])
@pytest.mark.parametrize("rule", ["adamw", "sgd"])
def test_a_named_run_resumes_with_its_cuts_and_its_history(client, tmp_path, resume, rule):
    def make(model, **run):
        schedule = {"name": "plateau", "patience": 0, "factor": 0.5}
        settings = {"schedule": schedule, "accumulate": 2, "ema": 0.5}
        return RemoteOptimizer(model.parameters(), rule, client=client, lr=0.1, **settings, **run)

    id, model, later = (
        secrets.token_hex(8),
        perceptron(torch.bfloat16),
        perceptron(torch.bfloat16, 1),
    )
    train(model, optimizer := make(model, id=id), range(5))
    for value in (1, 2):
        optimizer.session().metric(value)
    save(model, optimizer, tmp_path)
    train(model, optimizer, range(5, 10))
    assert optimizer.last.lr == 0.05
    expected = optimizer.session().params("eval")
    load(later, resumed := make(later, id=id, resume=resume), tmp_path)
    train(later, resumed, range(5, 10))
    assert_same(later, model)
    torch.testing.assert_close(resumed.session().params("eval"), expected, rtol=0, atol=0)
    steps = [point["step"] for point in resumed.session().history() if point["lr"]]
    assert steps == [2, 4, 6, 8, 10]


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.mark.parametrize("run", [{}, {"id": "zero"}, {"id": "zero-resumed", "resume": True}])
def test_zero_resumes(service, one_rank, run):
    def make(model):
        return ZeroRedundancyOptimizer(
            model.parameters(), RemoteOptimizer, optimizer="adamw", url=service.url, **run, **ADAMW
        )

    model, later, expected = perceptron(), perceptron(seed=1), perceptron()
    train(model, optimizer := make(model), range(3))
    optimizer.consolidate_state_dict()
    weights, state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    train(model, optimizer, range(3, 6))
    later.load_state_dict(weights)
    (optimizer := make(later)).load_state_dict(state)
    later(torch.ones(4, dtype=torch.float64))
    train(later, optimizer, range(3, 5))
    train(expected, optim.AdamW(expected.parameters(), **ADAMW), range(5))
    assert_close(later, expected)
    assert optimizer.optim.session().info()["updates"] == 5


def test_torchs_file_of_a_narrow_model_loads_without_master_weights(client, tmp_path):
    twins = Twins(client, perceptron(torch.bfloat16))
    train(twins.local_model, twins.local, range(3))
    save(twins.local_model, twins.local, tmp_path)
    load(twins.model, twins.remote, tmp_path, dcp.DefaultLoadPlanner(allow_partial_load=True))
    twins.step()
    twins.check(rtol=0, atol=0.01)
    assert twins.remote.session().info()["updates"] == 4


def test_a_flattened_state_keeps_what_has_been_accumulated(client):
    def make(model):
        return RemoteOptimizer(model.parameters(), client=client, accumulate=3)

    flat = StateDictOptions(flatten_optimizer_state_dict=True)
    train(model := perceptron(), optimizer := make(model), range(4))
    weights, state = copy.deepcopy(get_state_dict(model, optimizer, options=flat))
    resumed = make(later := perceptron(seed=1))
    set_state_dict(later, resumed, model_state_dict=weights, optim_state_dict=state, options=flat)
    for each in [(model, optimizer), (later, resumed)]:
        train(*each, range(4, 6))
    assert_same(later, model)

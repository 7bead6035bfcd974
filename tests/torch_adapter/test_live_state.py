"""`optimizer.state`, and the libraries that read and write it."""

import copy
import pickle
from collections import defaultdict

import pytest
import torch
from torch import nn, optim

from gradwire.torch import RemoteOptimizer
from tests.torch_adapter.twins import ADAMW, Twins, assert_same, perceptron, saved, train


def zero_a_moment(model, optimizer):
    optimizer.state[model[0].weight]["exp_avg"].zero_()


def prune_through_views(model, optimizer):
    for slots in optimizer.state.values():
        slots["exp_avg"].view(-1)[::2] = 0
        slots["exp_avg_sq"].data.numpy()[0] *= 4


def rebind(model, optimizer):
    slots = optimizer.state[model[2].bias]
    slots["exp_avg"] = torch.ones_like(slots["exp_avg"])
    slots["step"] = torch.tensor(1.0)
    slots["exp_avg_sq"] *= 2


def merge_and_reset(model, optimizer):
    model[0].weight.data.mul_(0.5)
    optimizer.state[model[0].weight] = {}


def replace_all(_, optimizer):
    optimizer.state = defaultdict(dict)


def swap(model, optimizer):
    optimizer.state[model[2].bias] = copy.deepcopy(optimizer.state[model[2].bias])
    optimizer.state[model[2].bias]["step"] += 3


EDITS = [
    zero_a_moment,
    prune_through_views,
    rebind,
    merge_and_reset,
    replace_all,
    swap,
    lambda _, optimizer: optimizer.__setstate__({"state": defaultdict(dict)}),
    lambda _, optimizer: optimizer.state.clear(),
    lambda model, optimizer: optimizer.state.pop(model[0].bias),
    lambda model, optimizer: optimizer.state[model[0].bias].clear(),
]


def assert_states_match(twins):
    local, remote = twins.both(lambda m, o: [dict(o.state[param]) for param in m.parameters()])
    torch.testing.assert_close(remote, local)


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_has_torchs_effect(client, edit):
    twins = Twins(client)
    for _ in range(2):
        twins.step(2)
        twins.both(edit)
        assert_states_match(twins)
    twins.step(2)
    twins.check()
    assert_states_match(twins)
    assert [point["step"] for point in twins.remote.session().history()] == [1, 2, 3, 4, 5, 6]


def test_an_edit_is_saved_before_it_is_sent(client):
    twins = Twins(client)
    twins.step(2)
    twins.both(zero_a_moment)
    torch.testing.assert_close(saved(twins.remote)["state"], saved(twins.local)["state"])


def test_what_is_kept_across_steps_stays_live(client):
    def keep(model, optimizer):
        slots = optimizer.state[model[0].weight]
        return optimizer.state, slots, slots["exp_avg"], slots["exp_avg_sq"][0]

    twins = Twins(client)
    twins.step()
    expected, kept = twins.both(keep)
    for place in (1, 2, 3):
        twins.step()
        torch.testing.assert_close(kept[place], expected[place])
    twins.step()
    for _, _, moment, row in (expected, kept):
        moment.neg_()
        row += 1
    twins.step()
    twins.check()


def test_it_travels_only_when_it_is_touched(watched, proxy):
    twins = Twins(watched)
    twins.step()
    proxy.requests.clear()
    kept = [tensor for slots in twins.remote.state.values() for tensor in slots.values()]
    assert sum(tensor.norm() for tensor in kept) > 0
    twins.step(3)
    assert (proxy.count("/checkpoint"), proxy.count("PUT"), proxy.count("/step")) == (1, 0, 3)


def test_a_users_own_entries_stay_and_are_saved(client):
    def note(model, optimizer):
        optimizer.state[model[0].bias]["mask"] = torch.ones(5, dtype=torch.float64)
        optimizer.state["epoch"] = 3

    twins = Twins(client)
    twins.step()
    twins.both(note)
    twins.step()
    twins.remote.load_state_dict(saved(twins.local))
    twins.step()
    twins.check()
    torch.testing.assert_close(saved(twins.remote)["state"], saved(twins.local)["state"])


def test_copies_of_it_are_plain(client):
    twins = Twins(client)
    twins.step()
    slots = twins.remote.state[twins.model[0].bias]
    for duplicate in (copy.deepcopy(slots), pickle.loads(pickle.dumps(slots))):
        assert (type(duplicate), type(duplicate["exp_avg"])) == (dict, torch.Tensor)
        torch.testing.assert_close(duplicate, twins.local.state[twins.local_model[0].bias])
    assert type(slots["exp_avg"].clone()) is torch.Tensor


def test_adagrad_has_state_before_its_first_step(client):
    twins = Twins(client, kind=optim.Adagrad, initial_accumulator_value=0.5)
    assert_states_match(twins)
    twins.both(lambda model, optimizer: optimizer.state[model[0].bias]["sum"].add_(1))
    twins.step(2)
    twins.check()


def test_clearing_it_keeps_the_master_weights(client):
    model = perceptron(torch.bfloat16)
    optimizer = RemoteOptimizer(model.named_parameters(), client=client, lr=1e-4)
    train(model, optimizer, range(2))
    masters = optimizer.session().params()
    optimizer.state.clear()
    optimizer.param_groups[0]["lr"] = 0.0
    train(model, optimizer, [2])
    torch.testing.assert_close(optimizer.session().params(), masters, rtol=0, atol=0)


def test_a_parameter_that_leaves_and_returns_has_its_state(client):
    twins = Twins(client)
    twins.step(2)
    gone = twins.both(lambda _, optimizer: optimizer.param_groups[0]["params"].pop())
    twins.step(2)
    twins.both(lambda _, optimizer: optimizer.param_groups[0]["params"].append(gone.pop(0)))
    twins.step(2)
    twins.check()


def test_an_edit_keeps_a_cut_that_came_after_the_fetch(client):
    model, schedule = perceptron(), {"name": "plateau", "patience": 0, "factor": 0.5}
    optimizer = RemoteOptimizer(model.parameters(), client=client, lr=1.0, schedule=schedule)
    train(model, optimizer, [0])
    zero_a_moment(model, optimizer)
    assert [optimizer.session().metric(value)["lr"] for value in (1, 2)] == [1, 0.5]
    train(model, optimizer, [1])
    assert optimizer.last.lr == 0.5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("model_first", [True, False])
def test_schedule_free_saves_the_point_to_evaluate_and_resumes_exactly(client, dtype, model_first):
    def make(model):
        return RemoteOptimizer(model.parameters(), "schedule_free_adamw", client=client, lr=0.1)

    model, plain, later = perceptron(dtype), perceptron(dtype), perceptron(dtype, seed=1)
    train(plain, make(plain), range(6))
    train(model, optimizer := make(model), range(3))
    optimizer.eval()
    x = [torch.from_numpy(a).to(dtype) for a in optimizer.session().params("eval").values()]
    torch.testing.assert_close(list(model.parameters()), x)
    resumed = make(later)
    loads = [(later, saved(model)), (resumed, saved(optimizer))]
    for target, state in loads if model_first else reversed(loads):
        target.load_state_dict(state)
    for each, its_optimizer in [(model, optimizer), (later, resumed)]:
        with pytest.raises(ValueError, match=r"optimizer\.train\(\)"):
            train(each, its_optimizer, [3])
        its_optimizer.train()
        train(each, its_optimizer, range(3, 6))
        assert_same(each, plain)


def test_schedule_free_follows_its_authors_package(client):
    from schedulefree import AdamWScheduleFree

    twins, options = Twins(client), {"lr": 0.1, "weight_decay": 0.2, "warmup_steps": 2}
    twins.local = AdamWScheduleFree(twins.local_model.parameters(), **options)
    make = RemoteOptimizer
    twins.remote = make(twins.model.parameters(), "schedule_free_adamw", client=client, **options)
    for change in (nn.Module.eval, lambda model: model[0].weight.data.mul_(2), None):
        twins.both(lambda _, optimizer: optimizer.train())
        twins.step(3)
        twins.both(lambda _, optimizer: optimizer.eval())
        twins.check()
        if change:
            change(twins.model), change(twins.local_model)
    twins.remote.load_state_dict(saved(twins.local))
    twins.both(lambda _, optimizer: optimizer.train())
    twins.step(2)
    twins.check()


@pytest.mark.parametrize("through", ["its own session", "another client"])
@pytest.mark.parametrize("schedule", [None, {"name": "cosine", "total_steps": 9}])
def test_a_patched_option_is_in_the_groups_and_survives_a_resume(client, through, schedule):
    def make(model, **run):
        params = model.parameters()
        return RemoteOptimizer(params, "adamw", client=client, schedule=schedule, **run, **ADAMW)

    id = f"patched-{bool(schedule)}-{through[0]}"
    train(model := perceptron(), optimizer := make(model, id=id), [0])
    session = optimizer.session() if through == "its own session" else client.session(id)
    session.patch(optimizer={"lr": 0.5, "betas": [0.1, 0.2]})
    if through == "another client":
        train(model, optimizer, [1])
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["betas"]) == (
        0.5,
        (0.1, 0.2),
    )
    (loaded := make(twin := copy.deepcopy(model))).load_state_dict(saved(optimizer))
    (resumed := make(later := perceptron(), id=id, resume=True)).catch_up()
    rate = session.info()["lr"]
    for each, its_optimizer in [(twin, loaded), (later, resumed)]:
        train(each, its_optimizer, [2])
        assert its_optimizer.last.lr == rate
    assert_same(later, twin)


def test_a_save_notices_a_patch_that_no_step_has_met(client):
    twins = Twins(client)
    twins.step()
    client.session(twins.remote.id).patch(optimizer={"lr": 0.5})
    assert saved(twins.remote)["param_groups"][0]["lr"] == 0.5


def test_a_scheduler_goes_on_from_a_patched_rate(client):
    twins = Twins(client)
    scheduler = optim.lr_scheduler.ExponentialLR(twins.remote, 0.5)
    for step in range(3):
        if step == 1:
            client.session(twins.remote.id).patch(optimizer={"lr": 0.4})
        twins.step()
        scheduler.step()
    assert twins.remote.last.lr == 0.2


def test_a_patch_back_to_the_first_rate_counts(client):
    twins = Twins(client)
    twins.remote.param_groups[0]["lr"] = 0.001
    twins.step()
    twins.remote.session().patch(optimizer={"lr": ADAMW["lr"]})
    twins.step()
    assert twins.remote.last.lr == ADAMW["lr"]


def test_a_state_can_be_put_aside_and_assigned_again(client):
    def put_aside(_, optimizer):
        kept, optimizer.state = optimizer.state, defaultdict(dict)
        return kept

    twins = Twins(client)
    twins.step(2)
    kept = twins.both(put_aside)
    twins.step(2)
    twins.local.state, twins.remote.state = kept
    twins.step(2)
    twins.check()


def test_a_loaded_state_shows_even_with_a_count_of_zero(client):
    twins = Twins(client)
    twins.step()
    state = saved(twins.local)
    state["state"][0]["step"].zero_()
    twins.both(lambda _, optimizer: optimizer.load_state_dict(copy.deepcopy(state)))
    assert_states_match(twins)


def test_a_shallow_copy_shares_the_state_and_a_subclass_can_be_copied(client):
    class Tuned(RemoteOptimizer):
        def __init__(self, model):
            super().__init__(model.parameters(), "adamw", client=client, **ADAMW)

    twins = Twins(client)
    twins.remote = original = Tuned(twins.model)
    for twins.remote in (copy.copy(original), original):
        twins.step()
    twins.model, twins.remote = copy.deepcopy((twins.model, original))
    twins.step()
    twins.check()

"""torch's schedulers, clipping and loss scaling."""

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW, lr_scheduler

from gradwire.torch import RemoteOptimizer
from tests.torch_adapter.twins import Twins, perceptron, train

SCHEDULERS = {
    "step": lambda o: lr_scheduler.StepLR(o, 2, 0.5),
    "warm-up from zero": lambda o: lr_scheduler.LambdaLR(o, lambda step: step / 4),
    "one group only": lambda o: lr_scheduler.LambdaLR(o, [lambda k: 0.5**k, lambda _: 1]),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, [0.1, 0.3], total_steps=10),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.2, step_size_up=2),
}


def two_groups(model):
    return [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.02}]


def train_with(scheduler_for, steps=7):
    def run(model, optimizer):
        scheduler = scheduler_for(optimizer)
        for seed in range(steps):
            train(model, optimizer, [seed])
            scheduler.step()

    return run


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize(("kind", "options"), [(AdamW, {}), (SGD, {"momentum": 0.5})])
def test_a_scheduler_costs_no_request(watched, proxy, name, kind, options):
    twins = Twins(watched, kind=kind, params=two_groups, lr=0.1, weight_decay=0.2, **options)
    proxy.requests.clear()
    twins.both(train_with(SCHEDULERS[name]))
    twins.check()
    assert proxy.count("/step") == len(proxy.requests) == 7


def test_momentum_that_a_scheduler_switches_on_costs_one_request(watched, proxy):
    twins = Twins(watched, kind=SGD, params=two_groups, lr=0.1)
    twins.both(train_with(SCHEDULERS["one cycle"]))
    twins.check()
    assert proxy.count("PATCH") == 1


def test_rates_and_betas_may_be_tensors(client):
    def groups(model):
        lr, *betas = (torch.tensor(value, dtype=torch.float64) for value in (0.1, 0.5, 0.75))
        return [{"params": model.parameters(), "lr": lr, "betas": tuple(betas)}]

    twins = Twins(client, params=groups)
    twins.both(train_with(SCHEDULERS["step"]))
    twins.check(rtol=1e-6, atol=1e-7)


def test_more_groups_than_a_url_can_hold(watched, proxy):
    model = nn.ParameterList(torch.ones(2, dtype=torch.float64) for _ in range(300))
    twins = Twins(watched, model, params=lambda m: [{"params": param} for param in m])
    twins.both(train_with(lambda o: lr_scheduler.ExponentialLR(o, 0.7), steps=3))
    twins.check()
    assert max(map(len, proxy.requests)) < 4000


def test_the_services_schedule_scales_a_rate_that_is_changed_here(client):
    param = torch.zeros(1, dtype=torch.float64, requires_grad=True)
    param.grad = torch.ones_like(param)
    schedule = {"name": "exponential", "steps": 1, "factor": 0.5}
    optimizer = RemoteOptimizer([param], "sgd", client=client, lr=1, schedule=schedule)
    optimizer.step()
    optimizer.param_groups[0]["lr"] = 0.1
    optimizer.step()
    assert param.item() == pytest.approx(-1 - 0.1 * 0.5)


def test_a_step_that_the_scaler_skips_advances_nothing(client):
    def run(model, optimizer):
        scaler = torch.amp.GradScaler("cpu")
        for factor in (1, torch.inf, 2, 3):
            optimizer.zero_grad()
            scaler.scale(model(torch.ones(4)).square().sum() * factor).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()

    twins = Twins(client, perceptron(torch.float32))
    twins.both(run)
    twins.check()
    assert twins.remote.session().info()["updates"] == 3

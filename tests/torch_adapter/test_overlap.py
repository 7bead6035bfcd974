"""Sending gradients during the backward pass changes no bit, and never doubles the traffic.

GRADWIRE_TEST_DEVICE=cuda puts the models on a GPU.
"""

import copy
import gc
import os
import pickle
import secrets
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradwire import Client, Invalid
from gradwire.stepping.early import EarlyStep
from gradwire.torch import RemoteOptimizer
from tests.support.proxy import Proxy, relay
from tests.support.redis_servers import wait_until
from tests.torch_adapter.twins import ADAMW, assert_same, saved

DEVICE = os.environ.get("GRADWIRE_TEST_DEVICE", "cpu")
WIDTH = 128
FEW, MANY = 5, 14  # Steps: enough for a steady loop, and enough to see a pause after a waste.
LEARNING = 2  # The first step adds the hooks, and the second shows what they see.


def network(dtype=torch.float32):
    torch.manual_seed(0)
    layers = [layer for _ in range(4) for layer in (nn.Linear(WIDTH, WIDTH), nn.Tanh())]
    return nn.Sequential(*layers).to(DEVICE, dtype)


def loss_of(model, seed, forward=None):
    inputs = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(seed))
    inputs = inputs.to(DEVICE, next(model.parameters()).dtype).requires_grad_()
    return (forward or model)(inputs).square().mean()


def has_hooks(model):
    return any(param._post_accumulate_grad_hooks for param in model.parameters())


def senders():
    return {thread for thread in threading.enumerate() if thread.name == "gradwire-early"}


class Meter:
    """Counts the bytes of bodies that pass a proxy, both ways."""

    def __init__(self):
        self.sizes = []

    def __call__(self, exchange):
        status, headers, body = exchange.forward()
        self.sizes.append(len(exchange.body) + len(body))
        exchange.reply(status, headers, body)


class Run(NamedTuple):
    model: nn.Module
    early_steps: int
    traffic: int


def run(service, loop, steps, overlap, make=network, rule="adamw", **settings):
    with Proxy(service.port) as proxy, Client(proxy.url, parts=True) as client:
        model, meter = make(), Meter()
        options = settings.pop("options", ADAMW)
        optimizer = RemoteOptimizer(
            model.parameters(), rule, client=client, overlap=overlap, **options, **settings
        )
        proxy.choose = lambda _: meter
        loop(model, optimizer, steps)
        proxy.choose = lambda _: relay
        result = Run(model, optimizer.early_steps, sum(meter.sizes))
        optimizer.close()
        return result


def compare(service, loop, steps=FEW, **arguments):
    """Checks the bits. Returns the number of early steps, and the extra traffic in steps."""
    off, on = (run(service, loop, steps, overlap, **arguments) for overlap in (False, True))
    assert_same(on.model, off.model)
    assert off.early_steps == 0
    return on.early_steps, steps * (on.traffic / off.traffic - 1)


def loop_of(passes=lambda step: 1, before=None, after=None, forward=None, set_to_none=True):
    """A training loop. `before` runs between the backward pass and the step."""

    def loop(model, optimizer, steps):
        for step in range(steps):
            optimizer.zero_grad(set_to_none)
            for each in range(passes(step)):
                loss = loss_of(model, 10 * step + each, forward and forward(model, step))
                loss.backward()
            options = before(model, optimizer, step) if before else None
            optimizer.step(loss=loss, **options if isinstance(options, dict) else {})
            if after:
                after(model, optimizer, step)

    return loop


def clip_to(norm):
    return lambda model, *_: nn.utils.clip_grad_norm_(model.parameters(), norm)


def set_rate(_, optimizer, step):
    optimizer.param_groups[0].update(lr=0.05 / (step + 2), betas=(0.5 + step / 100, 0.9))


def with_closures(model, optimizer, steps):
    for step in range(steps):

        def closure(step=step):
            optimizer.zero_grad()
            (loss := loss_of(model, step)).backward()
            return loss

        optimizer.step(closure)


def as_a_discriminator(model, optimizer, steps):
    """Another network's backward pass leaves gradients here too, which are thrown away."""
    for step in range(steps):
        for seed in (100 + step, step):
            optimizer.zero_grad()
            loss_of(model, seed).backward()
        optimizer.step()


def with_scaler(scale):
    def loop(model, optimizer, steps):
        scaler = torch.amp.GradScaler(DEVICE, init_scale=scale, backoff_factor=0.5)
        for step in range(steps):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, step) * (torch.inf if step in (3, 9) else 1)).backward()
            scaler.step(optimizer)
            scaler.update()

    return loop


def with_a_frozen_layer():
    (model := network())[2].requires_grad_(False)
    return model


def with_tied_weights():
    model = network()
    model[4].weight = model[0].weight
    return model


def with_a_transposed_weight():
    model = network()
    model[2].weight.data = model[2].weight.data.t()
    return model


def checkpointed(is_reentrant):
    """Each half runs twice, so a reentrant backward pass finishes its gradients twice."""

    def forward(model, _):
        def twice(inputs):
            for half in (model[:4], model[4:]) * 2:
                inputs = checkpoint(half, inputs, use_reentrant=is_reentrant)
            return inputs

        return twice

    return loop_of(forward=forward)


def drop_a_gradient(model, *_):
    model[0].bias.grad = None


STEADY = {
    "plain": (loop_of(), {}),
    "accumulation": (loop_of(passes=lambda _: 3), {}),
    "clipping that does not bite": (loop_of(before=clip_to(1e9)), {}),
    "the service's clipping, unreached": (loop_of(), {"clip": {"norm": 1e9}}),
    "a scheduler": (loop_of(after=set_rate), {}),
    "the service's schedule": (loop_of(), {"schedule": {"name": "constant", "warmup_steps": 30}}),
    "the service's accumulation": (loop_of(), {"accumulate": 2}),
    "a weight": (loop_of(before=lambda *_: {"weight": 4}), {}),
    "closures": (with_closures, {}),
    "a pass that is thrown away": (as_a_discriminator, {}),
    "an unused layer": (loop_of(forward=lambda model, _: model[:6]), {}),
    "a frozen layer": (loop_of(), {"make": with_a_frozen_layer}),
    "tied weights": (loop_of(), {"make": with_tied_weights}),
    "a dropped gradient": (loop_of(before=drop_a_gradient), {}),
    "a transposed weight": (loop_of(), {"make": with_a_transposed_weight}),
    "master weights": (loop_of(), {"make": lambda: network(torch.bfloat16)}),
    "float64": (loop_of(), {"make": lambda: network(torch.float64)}),
    "checkpointing": (checkpointed(False), {}),
    "reentrant checkpointing": (checkpointed(True), {}),
    "int8": (loop_of(), {"wire": "int8"}),
    "int4": (loop_of(), {"wire": "int4"}),
}


@pytest.mark.parametrize(("loop", "arguments"), STEADY.values(), ids=STEADY)
def test_a_steady_loop_sends_every_step_early_and_once(service, loop, arguments):
    early_steps, extra = compare(service, loop, **arguments)
    assert early_steps == FEW - LEARNING
    assert extra < 0.1


def test_zeros_of_a_layer_that_fell_out_of_use_are_sent_too(service):
    loop = loop_of(forward=lambda model, step: model[:6] if step else model, set_to_none=False)
    early_steps, extra = compare(service, loop)
    assert early_steps == FEW - LEARNING and extra < 0.1


def halve_through_data(model, *_):
    model[0].weight.grad.data[0, 0] /= 2


def change_weights(model, *_):
    model[0].bias.data.mul_(0.5)


CHANGING = {
    "clipping that bites": (loop_of(before=clip_to(1e-3)), {}),
    "clipping on a lossy wire": (loop_of(before=clip_to(1e-3)), {"wire": "int8"}),
    "the service's clipping": (loop_of(), {"clip": {"norm": 1e-3}}),
    "an edit through .data": (loop_of(before=halve_through_data), {}),
    "GradScaler": (with_scaler(1024), {}),
    "passes by turns": (loop_of(passes=lambda step: 1 + step % 2), {}),
    "an extra pass in three": (loop_of(passes=lambda step: 1 + (step % 3 == 2)), {}),
    "layers by turns": (loop_of(forward=lambda model, step: model[: 6 + 2 * (step % 2)]), {}),
    "a rate set after the backward pass": (loop_of(before=set_rate), {}),
    "a weight that varies": (loop_of(before=lambda _, __, step: {"weight": 1 + step}), {}),
    "weights changed before the step": (loop_of(before=change_weights), {}),
}


@pytest.mark.parametrize(("loop", "arguments"), CHANGING.values(), ids=CHANGING)
def test_a_loop_that_defeats_the_prediction_soon_stops_paying_for_it(service, loop, arguments):
    assert compare(service, loop, MANY, **arguments)[1] < 3.1


def once(act, at=3):
    return lambda model, optimizer, step: act(model, optimizer) if step == at else None


def start_again(model, optimizer):
    optimizer.zero_grad()
    loss_of(model, 99).backward()


def edit_state(model, optimizer):
    optimizer.state[model[0].bias]["exp_avg"].mul_(0.5)


def refuse_a_step(model, optimizer):
    optimizer.zero_grad()
    (loss_of(model, 99) * torch.nan).backward()
    with pytest.raises(Invalid):
        optimizer.step()


UPSETS = {
    "zero_grad without a step": loop_of(before=once(start_again)),
    "a refused step": loop_of(after=once(refuse_a_step)),
    "a save": loop_of(before=once(lambda _, optimizer: saved(optimizer) and None)),
    "an edit of the state": loop_of(before=once(edit_state)),
    "a patch": loop_of(before=once(lambda _, o: o.session().patch(optimizer={"lr": 0.01}) and 0)),
    "freezing": loop_of(after=once(lambda model, _: model[6].requires_grad_(False))),
    "another float type": loop_of(after=once(lambda model, _: model.double())),
}


@pytest.mark.parametrize("loop", UPSETS.values(), ids=UPSETS)
def test_it_recovers_from_one_upset(service, loop):
    early_steps, extra = compare(service, loop, MANY)
    assert early_steps >= 5 and extra < 2


def test_a_loop_that_edits_the_state_at_every_step_soon_stops_paying_for_it(in_parts):
    """Each edit is uploaded, which makes the early step useless."""
    model, optimizer = warmed_up(in_parts)
    others, started = senders(), []

    def edit(*_):
        started.append(bool(senders() - others))
        edit_state(model, optimizer)

    loop_of(before=edit)(model, optimizer, 6)
    assert started == [True] + [False] * 5


def test_a_tensor_that_is_not_a_leaf_gets_no_hook(in_parts):
    (weight := torch.ones(4, device=DEVICE, requires_grad=True).clone()).retain_grad()
    optimizer = RemoteOptimizer([weight], "sgd", lr=0.25, client=in_parts)
    for _ in range(4):
        optimizer.zero_grad()
        weight.sum().backward()
        optimizer.step()
    assert weight.tolist() == [0] * 4


def test_it_follows_unfreezing_and_new_groups(service):
    def grow(model, optimizer):
        model[2].requires_grad_(True)
        model.append(nn.Linear(WIDTH, WIDTH).to(DEVICE))
        optimizer.add_param_group({"params": model[-1].parameters(), "lr": 0.01})

    early_steps, extra = compare(service, loop_of(after=once(grow)), MANY, make=with_a_frozen_layer)
    assert early_steps >= 5 and extra < 2


def test_sparse_gradients_are_never_sent_early(service):
    def make():
        return network().insert(0, nn.Embedding(500, WIDTH, sparse=True).to(DEVICE))

    def forward(model, step):
        return lambda _: model(torch.tensor([step, 2 * step], device=DEVICE))

    early_steps, extra = compare(
        service, loop_of(forward=forward), make=make, rule="sgd", options={"lr": 0.1}
    )
    assert early_steps == 0 and extra < 0.1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_model_is_sent_early(service):
    def loop(model, optimizer, steps):
        compiled = torch.compile(model, backend="aot_eager")
        loop_of(forward=lambda *_: compiled)(model, optimizer, steps)

    assert compare(service, loop)[0] == FEW - LEARNING


def test_ddp_may_rewrite_the_gradients_after_the_hooks(service, tmp_path, monkeypatch):
    def halving(_, bucket):
        (done := torch.futures.Future()).set_result(bucket.buffer() / 2)
        return done

    def loop(model, optimizer, steps):
        wrapped = nn.parallel.DistributedDataParallel(model)
        wrapped.register_comm_hook(None, halving)
        loop_of(forward=lambda *_: wrapped)(model, optimizer, steps)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = f"file://{tmp_path}/store"
    torch.distributed.init_process_group("gloo", init_method=store, rank=0, world_size=1)
    try:
        assert compare(service, loop, MANY)[1] < 3.1
    finally:
        torch.distributed.destroy_process_group()


@pytest.fixture
def in_parts(proxy):
    with Client(proxy.url, parts=True) as client:
        yield client


def warmed_up(client, **arguments):
    model = network()
    optimizer = RemoteOptimizer(model.parameters(), "adamw", client=client, **ADAMW, **arguments)
    fit(model, optimizer, range(3))
    return model, optimizer


def fit(model, optimizer, seeds):
    for seed in seeds:
        optimizer.zero_grad()
        loss_of(model, seed).backward()
        optimizer.step()


def test_parts_go_up_before_the_backward_pass_ends(in_parts, proxy):
    model, optimizer = warmed_up(in_parts)
    parts, steps = proxy.count("/parts/"), proxy.count("/step")

    def wait_for_a_part(_):
        wait_until(lambda: proxy.count("/parts/") > parts, "a part is sent")

    optimizer.zero_grad()
    (hidden := model[0](torch.ones(1, WIDTH, device=DEVICE))).register_hook(wait_for_a_part)
    model[1:](hidden).sum().backward()
    assert proxy.count("/step") == steps
    optimizer.step()
    assert optimizer.early_steps == 2


def test_an_upload_of_the_state_ends_the_early_step_first(in_parts, proxy):
    """Or its parts would displace those of the step that follows."""

    def look(exchange):
        left.append(senders() & started)
        relay(exchange)

    model, optimizer = warmed_up(in_parts)
    others, left = senders(), []
    loss_of(model, 0).backward()
    started = senders() - others
    edit_state(model, optimizer)
    proxy.once(look, "/checkpoint?replace")
    optimizer.step()
    assert started and left == [set()]


@pytest.mark.parametrize("wire", [None, "int8"])
def test_sync_workers_end_on_the_same_bits(in_parts, wire):
    def work(member, worker):
        fit(*member, range(100 * worker, 100 * worker + 8))

    def team(overlaps):
        run = {"id": secrets.token_hex(8), "workers": 3, "wire": wire, "client": in_parts, **ADAMW}
        models = [network() for _ in overlaps]
        members = [
            (model, RemoteOptimizer(model.parameters(), "adamw", worker=n, overlap=overlap, **run))
            for n, (model, overlap) in enumerate(zip(models, overlaps, strict=True))
        ]
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(work, members, range(3)))
        return models[0], [optimizer.early_steps for _, optimizer in members]

    expected, _ = team([False] * 3)
    for overlaps in ([True] * 3, [True, False, True]):
        model, early_steps = team(overlaps)
        assert_same(model, expected)
        assert early_steps == [6 * overlap for overlap in overlaps]


@pytest.mark.parametrize("wire", [None, "int4"])
def test_sync_workers_whose_guesses_go_wrong_at_other_steps_end_on_the_same_bits(in_parts, wire):
    """The others have been previewing a round with the gradient that is withdrawn."""
    upsets = [
        once(clip_to(1e-3), at=2),
        once(start_again, at=3),
        lambda _, __, step: {"weight": 3 if step in (4, 9) else 1},
    ]

    def work(member, upset):
        loop_of(before=upset)(*member, 11)

    def team(overlap):
        run = {"id": secrets.token_hex(8), "workers": 3, "wire": wire, "client": in_parts, **ADAMW}
        members = [
            (model, RemoteOptimizer(model.parameters(), "adamw", worker=n, overlap=overlap, **run))
            for n, model in enumerate([network() for _ in upsets])
        ]
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(work, members, upsets))
        return members

    (expected, _), *_ = team(False)
    for model, optimizer in team(True):
        assert_same(model, expected)
        assert optimizer.early_steps >= 3


@pytest.mark.parametrize("is_shared", [False, True])
def test_two_optimizers_on_one_model(in_parts, is_shared):
    def train(overlap):
        model = network()
        optimizers = [
            RemoteOptimizer(part.parameters(), "adamw", client=in_parts, overlap=overlap, **ADAMW)
            for part in (model[:4], model if is_shared else model[4:])
        ]
        for step in range(FEW):
            model.zero_grad()
            loss_of(model, step).backward()
            for optimizer in optimizers:
                optimizer.step()
        return model, [optimizer.early_steps for optimizer in optimizers]

    model, early_steps = train(True)
    assert_same(model, train(False)[0])
    assert early_steps == [0 if is_shared else FEW - LEARNING] * 2


@pytest.mark.parametrize("wire", [None, "int8"])
def test_async_workers_end_on_the_same_bits(in_parts, wire):
    def team(overlap):
        run = {"id": secrets.token_hex(8), "workers": {"mode": "async"}, "wire": wire}
        members = [warmed_up(in_parts, worker=n, overlap=overlap, **run) for n in range(2)]
        for step in range(6):
            for worker, (model, optimizer) in enumerate(members):
                optimizer.zero_grad()
                loss_of(model, 10 * step + worker).backward()
            for _, optimizer in members:
                optimizer.step()
        return members[0][0]

    assert_same(team(True), team(False))


def test_there_are_no_hooks_where_it_cannot_pay(client, in_parts):
    assert not has_hooks(warmed_up(client)[0])
    assert not has_hooks(warmed_up(in_parts, overlap=False)[0])


def test_the_hooks_go_with_the_optimizer(in_parts):
    model, optimizer = warmed_up(in_parts)
    assert has_hooks(model)
    loss_of(model, 0).backward()
    optimizer.close()
    assert not has_hooks(model)

    model, optimizer = warmed_up(in_parts)
    loss_of(model, 0).backward()
    weights = weakref.ref(optimizer._remote.weights)
    del optimizer
    gc.collect()
    assert not has_hooks(model) and weights() is None


@pytest.mark.parametrize("overlap", [False, True])
def test_copies_have_hooks_of_their_own(in_parts, overlap):
    model, optimizer = warmed_up(in_parts, overlap=overlap)
    twins = [copy.deepcopy((model, optimizer)), pickle.loads(pickle.dumps((model, optimizer)))]
    assert not any(has_hooks(twin) for twin, _ in twins)
    for member in [(model, optimizer), *twins]:
        fit(*member, range(3, 7))
        assert_same(member[0], model)
    assert (optimizer.early_steps, twins[0][1].early_steps) == ((5, 2) if overlap else (0, 0))


def test_a_fault_in_a_hook_does_not_reach_the_backward_pass(in_parts, monkeypatch):
    def fail(*_):
        raise MemoryError

    expected, _ = warmed_up(in_parts, overlap=False)
    monkeypatch.setattr(EarlyStep, "offer", fail)
    model, optimizer = warmed_up(in_parts)
    assert_same(model, expected)
    assert optimizer.early_steps == 0

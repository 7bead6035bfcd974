"""Whole teams, through the Python client."""

import asyncio

import numpy as np
import pytest

from gradwire import AsyncClient
from tests.client.models import ADAMW, MIXED, bits, draw
from tests.workers.team import DESCENT, together

MODES = {
    "sync": {"mode": "sync", "count": 3},
    "async": {"mode": "async"},
    "ssp": {"mode": "ssp", "count": 3, "max_lead": 2},
}


@pytest.mark.slow
def test_four_unequal_workers_match_one_process_on_the_joined_batch(client):
    import torch

    inputs, targets = torch.tensor(np.random.default_rng(0).normal(size=(2, 40, 5)))
    batches = [slice(0, 1), slice(1, 5), slice(5, 16), slice(16, 40)]
    shapes = {"hidden": (5, 8), "output": (8, 5)}

    def gradients(params, batch):
        hidden, output = leaves = [torch.tensor(p, requires_grad=True) for p in params.values()]
        loss = ((inputs[batch] @ hidden).tanh() @ output - targets[batch]).square().mean()
        return torch.autograd.grad(loss, leaves)

    def work(id, rank):
        params, batch = draw(shapes, 0, np.float64), batches[rank]
        settings = {
            "optimizer": ADAMW,
            "clip": {"norm": 2},
            "workers": {"mode": "sync", "count": 4},
        }
        session = client.create(params, id=id, worker=rank, **settings)
        for _ in range(40):
            grads = [gradient.numpy() for gradient in gradients(params, batch)]
            session.update(params, grads, weight=batch.stop - batch.start)
        assert bits(session.params()) == bits(params)
        return params

    expected = draw(shapes, 0, np.float64)
    views = [torch.from_numpy(array) for array in expected.values()]
    optimizer = torch.optim.AdamW(views, lr=ADAMW["lr"], weight_decay=ADAMW["weight_decay"])
    for _ in range(40):
        grads = gradients(expected, slice(None))
        # torch's own clip adds 1e-6 to the norm.
        factor = min(1, 2 / (torch.nn.utils.get_total_norm(grads).item() + 1e-6))
        for view, gradient in zip(views, grads, strict=True):
            view.grad = gradient * factor
        optimizer.step()

    first, *others = together(work, 4)
    assert all(bits(params) == bits(first) for params in others)
    for name, array in expected.items():
        np.testing.assert_allclose(first[name], array, rtol=0, atol=1e-12)


@pytest.mark.parametrize("mode", MODES)
def test_workers_that_create_at_once_all_start_from_one_of_their_weights(client, mode):
    def work(id, rank):
        params = draw(MIXED, rank)
        session = client.create(params, id=id, worker=rank, workers=MODES[mode])
        return bits(params), session.next_step

    first, *others = together(work, 8)
    assert others == [first] * 7
    assert first in [(bits(draw(MIXED, rank)), 0) for rank in range(8)]


@pytest.mark.parametrize("wire", ["bfloat16", "int8"])
@pytest.mark.parametrize("mode", MODES)
def test_a_lossy_wire_keeps_the_bits_together_and_loses_nothing_over_time(client, mode, wire):
    steps, grads = 32, [draw({"w": (700,)}, rank)["w"] for rank in range(3)]

    def work(id, rank):
        params = np.zeros(700, np.float32)
        settings = {"optimizer": DESCENT, "reduce": "sum", "wire": wire, "workers": MODES[mode]}
        session = client.create(params, id=id, worker=rank, **settings)
        for _ in range(steps):
            assert session.update(params, grads[rank]).applied
        return session, params

    session, params = max(together(work, 3), key=lambda result: result[0].next_step)
    assert params.tobytes() == session.params().tobytes()
    # About one step's rounding. Without the carry it would be that of all 32.
    assert 1e-3 < np.abs(params + steps * sum(grads)).max() < 0.08


@pytest.mark.slow
def test_128_workers_finish_rounds_while_health_checks_answer(service, client, http):
    count, workers = 128, {"mode": "sync", "count": 128, "timeout_seconds": 200}
    session = client.create(np.zeros(100), optimizer=DESCENT, workers=workers)

    def waiting():
        assert http.get("/healthz").status_code == http.get("/readyz").status_code == 200
        return sum(m["state"] == "waiting" for m in session.info()["roster"]["members"])

    async def work(client, rank):
        mine, params = await client.session(session.id, worker=rank), np.zeros(100)
        for _ in range(3):
            while rank == 0 and await asyncio.to_thread(waiting) < count - 1:  # noqa: ASYNC110
                await asyncio.sleep(0.02)
            await mine.update(params, np.full(100, rank))
        return params

    async def everyone():
        async with AsyncClient(service.url) as client:
            return await asyncio.gather(*(work(client, rank) for rank in range(count)))

    np.testing.assert_array_equal(asyncio.run(everyone()), np.full((count, 100), -3 * 127 / 2))

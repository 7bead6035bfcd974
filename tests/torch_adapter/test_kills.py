"""Trainer and Lightning, killed at random moments and run again by the same command."""

import multiprocessing
import os
import random
import secrets
import time

import pytest
import torch

pytestmark = pytest.mark.slow

RUNS = int(os.environ.get("GRADWIRE_TEST_RUNS", 1))


@pytest.fixture(scope="module")
def processes():
    """Forked from one that has imported the frameworks, which takes far longer than a run."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.torch_adapter.jobs"])
    return context


def run(processes, job, folder, dtype, workers, kill_after=None, **run):
    """With `kill_after`, all die that many steps and seconds after their start."""
    steps = processes.Semaphore(0)
    team = [
        processes.Process(
            target=job,
            args=(folder, dtype, steps, rank),
            kwargs=run | ({"workers": workers, "worker": rank} if workers else {}),
        )
        for rank in range(workers or 1)
    ]
    try:
        for process in team:
            process.start()
        if kill_after is None:
            for process in team:
                process.join(120)
            assert [process.exitcode for process in team] == [0] * len(team)
            return [torch.load(folder / f"final-{rank}.pt") for rank in range(len(team))]
        count, seconds = kill_after
        for _ in range(count * len(team)):
            # An earlier attempt may have outrun its kill, and left this one fewer steps to take.
            while not steps.acquire(timeout=0.1) and any(each.is_alive() for each in team):
                pass
        assert not any(process.exitcode for process in team)
        return time.sleep(seconds)
    finally:
        for process in team:
            process.kill()
        for process in team:
            process.join()


@pytest.mark.parametrize(
    ("name", "dtype", "workers"),
    [
        ("under_trainer", torch.float32, None),
        ("under_trainer", torch.bfloat16, None),
        ("under_lightning", torch.float32, None),
        ("under_lightning", torch.bfloat16, None),
        ("under_trainer", torch.bfloat16, 2),
    ],
)
def test_the_run_ends_on_the_uninterrupted_weights(
    service, client, processes, tmp_path, name, dtype, workers
):
    from tests.torch_adapter import jobs

    def attempt(id, kill_after=None):
        (folder := tmp_path / id).mkdir(exist_ok=True)
        job = getattr(jobs, name)
        return run(processes, job, folder, dtype, workers, kill_after, url=service.url, id=id)

    expected = attempt(secrets.token_hex(8))
    assert expected[0]["layers.0.bias"].ne(jobs.Regression(dtype).layers[0].bias).any()
    for seed in range(RUNS):
        rng, id = random.Random(f"{name} {dtype} {workers} {seed}"), secrets.token_hex(8)
        # The first kill comes before any checkpoint, and the second after one.
        for count in (rng.randint(1, 3), rng.randint(6, 8), rng.randint(0, 5)):
            attempt(id, (count, rng.uniform(0, 0.02) if count else rng.uniform(0, 0.5)))
        torch.testing.assert_close(attempt(id), expected, rtol=0, atol=0)
        history = client.session(id).history()
        assert [point["step"] for point in history] == list(range(1, jobs.STEPS + 1))

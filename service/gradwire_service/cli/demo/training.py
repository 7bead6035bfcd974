"""The demo's training loop, and what it tells the user."""

import secrets
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from gradwire import Client, Session
from gradwire_service.cli.demo import spirals

_BATCH = 128
_HELD_OUT = 2000
_REPORTS = 50  # How often a run is evaluated.
_LINES = 10  # How many of those reports are printed where there is no terminal.
_TTL_SECONDS = 24 * 3600


@dataclass
class Run:
    optimizer: str
    session: Session
    params: spirals.Params


def train(client: Client, optimizers: list[str], lr: float, steps: int) -> None:
    """Train the same network on the same batches with each optimizer, side by side."""
    runs = _create_runs(client, optimizers, lr, steps)
    ids = ",".join(run.session.id for run in runs)
    size = sum(array.size for array in runs[0].params.values())
    print(f"Training a network of {size:,} parameters to tell {spirals.ARMS} spirals apart.")
    print("Gradients are computed here. The optimizer and its state are in the service.")
    view = "session" if len(runs) == 1 else "compare"
    print(f"Dashboard: {client.link.endpoint.url}/#{view}={ids}\n", flush=True)

    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn()
    scores = TextColumn("{task.fields[scores]}")
    with Progress(*columns, scores, disable=not sys.stdout.isatty()) as progress:
        bars = [progress.add_task(run.optimizer, total=steps, scores="") for run in runs]
        for report, (step, losses, accuracies) in enumerate(_fit(runs, steps), start=1):
            for run, bar, loss, accuracy in zip(runs, bars, losses, accuracies, strict=True):
                line = f"loss {loss:.4f}  accuracy {accuracy:.1%}"
                progress.update(bar, completed=step, scores=line)
                if progress.disable and (report % (_REPORTS // _LINES) == 0 or step == steps):
                    print(f"{run.optimizer}  step {step}/{steps}  {line}", flush=True)
    print()
    for run, accuracy in zip(runs, accuracies, strict=True):
        print(f"{run.session.id} labels {accuracy:.1%} of {_HELD_OUT:,} unseen points correctly.")


def _create_runs(client: Client, optimizers: list[str], lr: float, steps: int) -> list[Run]:
    runs = []
    with ExitStack() as undo:  # If one optimizer is refused, no session is left behind.
        for optimizer in optimizers:
            params = spirals.initial_params(np.random.default_rng(0))
            label = "".join(filter(str.isalnum, optimizer))[:32]
            session = client.create(
                params,
                id=f"demo-{label}-{secrets.token_hex(3)}",
                optimizer={"name": optimizer, "lr": lr},
                schedule={"name": "cosine", "total_steps": steps, "warmup_steps": steps // 20},
                ttl_seconds=_TTL_SECONDS,
            )
            undo.callback(session.delete)
            runs.append(Run(session.settings["optimizer"]["name"], session, params))
        undo.pop_all()
    return runs


def _fit(runs: list[Run], steps: int) -> Iterator[tuple[int, list[float], list[float]]]:
    """Train, and yield the step, losses and held-out accuracies about `_REPORTS` times."""
    rng = np.random.default_rng(1)
    held_out = spirals.sample(rng, _HELD_OUT)
    for step in range(1, steps + 1):
        batch = spirals.sample(rng, _BATCH)
        losses = [_step(run, *batch) for run in runs]
        if step % max(1, steps // _REPORTS) == 0 or step == steps:
            yield step, losses, [_evaluate(run, *held_out) for run in runs]


def _step(run: Run, points: spirals.Floats, labels: spirals.Labels) -> float:
    with np.errstate(all="ignore"):  # If the run diverges, the service says so.
        loss, grads = spirals.loss_and_grads(run.params, points, labels)
    run.session.update(run.params, grads, loss=loss)
    return loss


def _evaluate(run: Run, points: spirals.Floats, labels: spirals.Labels) -> float:
    with np.errstate(all="ignore"):
        accuracy = spirals.accuracy(run.session.params(view="eval"), points, labels)
    run.session.metric(accuracy, "accuracy")
    return accuracy

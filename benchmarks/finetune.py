"""What `RemoteOptimizer` changes and costs. Starts its own Redis and service.

python -m benchmarks.finetune            # fine-tunes distilgpt2 with it and with torch's AdamW
python -m benchmarks.finetune --layouts  # its step beside `session.update`, on every layout
"""

import argparse
import math
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from time import perf_counter

import torch

from benchmarks.layouts import LAYOUTS, Shape
from benchmarks.timing import samples_ms
from gradwire import Client
from gradwire.torch import RemoteOptimizer
from tests.support.redis_servers import RedisServer
from tests.support.service import Service

MODEL = "distilbert/distilgpt2"
TEXT = Path(__file__).parents[1] / "LICENSE"
STEPS, WARM_UP, TOKENS = 33, 4, 64  # The last step reads the first one's passage again.
OPTIONS = {"lr": 5e-5, "weight_decay": 0.01}
SMALL_TENSORS = {"2000-small": {f"t{number}": (8, 8) for number in range(2000)}}
SECONDS = 8
MOST_PARAMETERS_TWICE = 50_000_000  # Two sessions of gpt2 could fill 20 GB of Redis.

Step = Callable[[], object]


def timed_ms(call: Step) -> float:
    before = perf_counter()
    call()
    return 1000 * (perf_counter() - before)


def finetune(make_optimizer: Callable[..., torch.optim.Optimizer]) -> Iterator[tuple[float, ...]]:
    """Each step's loss, and the milliseconds of its forward and backward pass and of its update."""
    from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

    text = " ".join(TEXT.read_text().split())
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", verbose=False)
    batches = tokens.input_ids.split(TOKENS, dim=1)[:-1]
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
    optimizer = make_optimizer(model.parameters(), **OPTIONS)
    scheduler = get_linear_schedule_with_warmup(optimizer, WARM_UP, STEPS)
    torch.manual_seed(0)  # The same dropout in both runs.
    for step in range(STEPS):
        batch, before = batches[step % len(batches)], perf_counter()
        optimizer.zero_grad()
        loss = model(batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        yield loss.item(), 1000 * (perf_counter() - before), timed_ms(optimizer.step)
        scheduler.step()


def compare_finetuning(client: Client) -> None:
    contenders = {
        "torch.optim.AdamW": torch.optim.AdamW,
        "torch.optim.AdamW, fused": partial(torch.optim.AdamW, fused=True),
        "RemoteOptimizer": partial(RemoteOptimizer, optimizer="adamw", client=client),
    }
    print("| Optimizer | First loss | Last loss | Largest difference | Model, ms | `step`, ms |")
    print("|---" * 6 + "|")
    reference: tuple[float, ...] = ()
    for name, make_optimizer in contenders.items():
        losses, *times = zip(*finetune(make_optimizer), strict=True)
        reference = reference or losses
        gap = max(abs(own - other) for own, other in zip(losses, reference, strict=True))
        model_ms, step_ms = map(statistics.median, times)
        print(
            f"| {name} | {losses[0]:.6f} | {losses[-1]:.6f} | {gap:.1e} "
            f"| {model_ms:.0f} | {step_ms:.0f} |"
        )


def plain_update(client: Client, params: list[torch.Tensor]) -> tuple[Step, Step]:
    arrays = [param.detach().numpy() for param in params]
    session = client.create(arrays, optimizer={"name": "adamw", **OPTIONS})
    return partial(session.update, arrays, [p.grad.numpy() for p in params]), session.delete


def adapted_update(client: Client, params: list[torch.Tensor]) -> tuple[Step, Step]:
    optimizer = RemoteOptimizer(params, "adamw", client=client, **OPTIONS)
    return optimizer.step, optimizer.close


def time_steps(client: Client, shapes: dict[str, Shape]) -> list[float]:
    """The median for each way. They take short turns, so that both meet the same noise."""
    ways = plain_update, adapted_update
    samples: dict[object, list[float]] = {way: [] for way in ways}
    fits_twice = sum(map(math.prod, shapes.values())) < MOST_PARAMETERS_TWICE
    for together in [ways] if fits_twice else [[way] for way in ways]:
        opened = {way: way(client, trained_tensors(shapes)) for way in together}
        began = perf_counter()
        while perf_counter() - began < SECONDS:
            for way, (step, _) in opened.items():
                samples[way] += samples_ms(step, seconds=0)
        for _, end in opened.values():
            end()
    return list(map(statistics.median, samples.values()))


def trained_tensors(shapes: dict[str, Shape]) -> list[torch.Tensor]:
    params = [torch.randn(shape, requires_grad=True) for shape in shapes.values()]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def compare_steps(client: Client, names: list[str]) -> None:
    print("| Layout | `session.update`, ms | `step`, ms | Added |\n" + "|---" * 4 + "|")
    for name, shapes in (LAYOUTS | SMALL_TENSORS).items():
        if not names or name in names:
            plain, adapted = time_steps(client, shapes)
            print(f"| {name} | {plain:.2f} | {adapted:.2f} | {adapted / plain - 1:+.0%} |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--layouts", nargs="*", choices=[*LAYOUTS, *SMALL_TENSORS])
    names = parser.parse_args().layouts
    with RedisServer() as redis, Service(redis=redis.url) as service, Client(service.url) as client:
        if names is None:
            compare_finetuning(client)
        else:
            compare_steps(client, names)


if __name__ == "__main__":
    main()

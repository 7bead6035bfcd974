"""Fine-tune distilgpt2 with `RemoteOptimizer` and torch's AdamW: python -m benchmarks.finetune"""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from time import perf_counter

import torch

from benchmarks.deployment import deployed
from gradwire import Client
from gradwire.torch import RemoteOptimizer

MODEL = "distilbert/distilgpt2"
TEXT = Path(__file__).parents[1] / "LICENSE"
STEPS, WARM_UP, TOKENS = 33, 4, 64  # The last step reads the first one's passage again.
OPTIONS = {"lr": 5e-5, "weight_decay": 0.01}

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
        model_ms, step_ms = (statistics.fmean(each[1:]) for each in times)  # The first warms up.
        print(
            f"| {name} | {losses[0]:.6f} | {losses[-1]:.6f} | {gap:.1e} "
            f"| {model_ms:.0f} | {step_ms:.0f} |"
        )


if __name__ == "__main__":
    with deployed() as url, Client(url) as client:
        compare_finetuning(client)

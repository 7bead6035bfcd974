"""A small regression under Hugging Face's `Trainer`. As a script, it is one process of several."""

import json
import sys
from pathlib import Path

import torch
from transformers import Trainer, TrainingArguments

from gradwire.torch import RemoteOptimizer

STEPS = 6
ROWS = [{"x": torch.tensor([i / 8, 1.0]), "labels": torch.tensor(i % 3.0)} for i in range(22)]


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(2))

    def forward(self, x, labels):
        guesses = x @ self.w
        return {"loss": (guesses - labels).square().mean(), "guesses": guesses}


def scores(evaluation):
    errors = abs(evaluation.predictions - evaluation.label_ids)
    return {"accuracy": (errors < 0.5).mean(), "remark": "text"}


def tracked(folder, session, eval_dataset=ROWS[:5], **arguments):
    """A trainer and its optimizer. An epoch's last step has fewer batches than the others."""
    model = Regression()
    optimizer = RemoteOptimizer(model.parameters(), "sgd", **{"lr": 0.1, **session})
    usual = {"max_steps": STEPS, "eval_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    usual |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
    quiet = {"use_cpu": True, "logging_steps": 1, "report_to": [], "disable_tqdm": True}
    trainer = Trainer(
        model,
        TrainingArguments(folder, **usual | quiet | arguments),
        train_dataset=ROWS,
        eval_dataset=eval_dataset,
        compute_metrics=scores,
        optimizers=(optimizer, None),
    )
    optimizer.track(trainer)
    return trainer, optimizer


if __name__ == "__main__":
    folder, session = sys.argv[1], json.loads(sys.argv[2])
    trainer, optimizer = tracked(folder, session, ddp_backend="gloo", eval_on_start=True)
    trainer.train()
    if trainer.is_world_process_zero():
        Path(folder, "log.json").write_text(json.dumps(trainer.state.log_history))
    torch.distributed.destroy_process_group()  # Or gloo's threads can abort the exit.

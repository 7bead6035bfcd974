"""Training scripts as their users would write them, to be killed and run again."""

import os
from pathlib import Path

import lightning
import torch
import transformers
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback, TrainingArguments

from gradwire.torch import RemoteOptimizer

STEPS, SAVE_EVERY, BATCH = 20, 5, 2
OPTIONS = {"lr": 0.02, "betas": (0.8, 0.9), "weight_decay": 0.5}


class Regression(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(dtype)

    def forward(self, x):
        x = x.to(self.layers[0].weight.dtype)
        return {"loss": (self.layers(x) - x.prod(1, keepdim=True)).float().square().mean()}


def examples(seed):
    return torch.randn(SAVE_EVERY * BATCH, 4, generator=torch.Generator().manual_seed(seed))


def latest(folder):
    """Neither framework's saving survives a kill, so a link marks what is whole."""
    return str(link.resolve()) if (link := folder / "latest").exists() else None


def mark_whole(path):
    (draft := Path(f"{path}.{os.getpid()}")).symlink_to(path)
    draft.replace(path.parent / "latest")


def under_trainer(folder, dtype, steps, rank=0, **run):
    class Saving(TrainerCallback):
        def on_step_end(self, *_, **__):
            steps.release()

        def on_save(self, args, state, *_, **__):
            mark_whole(folder / f"checkpoint-{state.global_step}")

    transformers.logging.set_verbosity_error()
    model = Regression(dtype)
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=STEPS,
        warmup_steps=4,
        save_steps=SAVE_EVERY,
        save_strategy="no" if rank else "steps",
        per_device_train_batch_size=BATCH,
        report_to=[],
        disable_tqdm=True,
    )
    optimizer = RemoteOptimizer(model.parameters(), "adamw", resume=False, **run, **OPTIONS)
    data = [{"x": x} for x in examples(rank)]
    trainer = Trainer(
        model, arguments, train_dataset=data, optimizers=(optimizer, None), callbacks=[Saving()]
    )
    trainer.train(resume_from_checkpoint=latest(folder))
    optimizer.close()  # A worker that was restarted alone may have steps left.
    torch.save(model.state_dict(), folder / f"final-{rank}.pt")


def under_lightning(folder, dtype, steps, rank=0, **run):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.example_input_array = Regression(dtype), examples(0)

        def forward(self, batch):
            return self.model(batch)["loss"]

        def training_step(self, batch):
            return self(batch)

        def configure_optimizers(self):
            optimizer = RemoteOptimizer(self.parameters(), "adamw", resume=False, **run, **OPTIONS)
            scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=STEPS + 1)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def save(trainer, _):
        if not rank:
            trainer.save_checkpoint(path := folder / f"{trainer.global_step}-{os.getpid()}.ckpt")
            mark_whole(path)

    module = Module()
    lightning.Trainer(
        accelerator="cpu",
        max_epochs=STEPS // SAVE_EVERY,
        callbacks=[
            LambdaCallback(on_train_batch_end=lambda *_: steps.release(), on_train_epoch_end=save)
        ],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(module, DataLoader(examples(rank), BATCH), ckpt_path=latest(folder))
    torch.save(module.model.state_dict(), folder / f"final-{rank}.pt")

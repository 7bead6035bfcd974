"""One script with either optimizer gives one loss curve, also after a resume from the middle."""

import copy
from functools import partial

import pytest
import torch
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.data import DataLoader

from gradwire.torch import RemoteOptimizer

pytestmark = pytest.mark.slow

STEPS, SAVED_AT, BATCH = 12, 6, 4
OPTIONS = {"lr": 0.01, "betas": (0.8, 0.9), "weight_decay": 0.5, "eps": 1e-6}
TEXTS = (torch.arange(8) * (1 + torch.arange(SAVED_AT * BATCH)[:, None] % 3)) % 11


def transformer():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 11, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    dropouts = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    return GPT2LMHeadModel(GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0))


def groups(model):
    matrices = [param for param in model.parameters() if param.ndim > 1]
    others = [param for param in model.parameters() if param.ndim == 1]
    return [{"params": matrices}, {"params": others, "weight_decay": 0.0}]


def plain_loop(make_optimizer, _):
    def run(start):
        for step in range(start, STEPS):
            if step == SAVED_AT:
                saved[:] = copy.deepcopy([part.state_dict() for part in parts])
            batch = TEXTS.split(BATCH)[step % SAVED_AT]
            loss = model(batch, labels=batch).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            yield loss.item()

    model, saved = transformer(), []
    optimizer = make_optimizer(groups(model))
    scheduler = OneCycleLR(optimizer, 0.02, total_steps=STEPS + 1)
    parts = model, optimizer, scheduler
    losses = list(run(0))
    for part, state in zip(parts, saved, strict=True):
        part.load_state_dict(state)
    return losses, list(run(SAVED_AT))


def under_lightning(make_optimizer, folder):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.losses = transformer(), []

        def training_step(self, batch):
            loss = self.model(batch, labels=batch).loss
            self.losses.append(loss.item())
            return loss

        def configure_optimizers(self):
            optimizer = make_optimizer(groups(self.model))
            scheduler = OneCycleLR(optimizer, 0.02, total_steps=STEPS + 1)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def run(checkpoint):
        module = Module()
        lightning.Trainer(
            accelerator="cpu",
            max_epochs=STEPS // SAVED_AT,
            gradient_clip_val=1.0,
            callbacks=[ModelCheckpoint(folder, "{epoch}", save_top_k=-1)],
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(module, DataLoader(TEXTS, BATCH), ckpt_path=checkpoint)
        return module.losses

    return run(None), run(folder / "epoch=0.ckpt")


def under_trainer(make_optimizer, folder):
    from transformers import Trainer, TrainingArguments

    def run(checkpoint):
        model = transformer()
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            max_steps=STEPS,
            save_steps=SAVED_AT,
            warmup_steps=2,
            per_device_train_batch_size=BATCH // 2,
            gradient_accumulation_steps=2,
            logging_steps=1,
            report_to=[],
            disable_tqdm=True,
        )
        texts = [{"input_ids": text, "labels": text} for text in TEXTS]
        optimizers = make_optimizer(groups(model)), None
        trainer = Trainer(model, arguments, train_dataset=texts, optimizers=optimizers)
        trainer.train(resume_from_checkpoint=checkpoint)
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    return run(None), run(str(folder / f"checkpoint-{SAVED_AT}"))[SAVED_AT:]


@pytest.mark.parametrize("script", [plain_loop, under_lightning, under_trainer])
def test_the_loss_curve_is_adamws(service, tmp_path, monkeypatch, script):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    expected, _ = script(partial(torch.optim.AdamW, **OPTIONS), tmp_path / "local")
    remote = partial(RemoteOptimizer, optimizer="adamw", url=service.url, **OPTIONS)
    losses, resumed = script(remote, tmp_path / "remote")
    assert len(losses) == STEPS
    assert losses[-1] < 0.8 * losses[0]
    assert losses == pytest.approx(expected, rel=1e-4)
    assert resumed == losses[SAVED_AT:]

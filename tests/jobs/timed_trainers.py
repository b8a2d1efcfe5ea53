"""Jobs under Hugging Face's Trainer and under Lightning that load slowly, validate, and keep their outputs."""

import sys
import time

import torch
from timed import Rows, megabyte, small
from torch.utils.data import DataLoader

STEPS = 250
FORWARD_S = 0.002


def collate(rows):
    time.sleep(0.02)  # origin: collate
    return {"x": torch.stack(rows)}


def loss_of(net, x):
    loss = (net(x) - x).square().mean()
    time.sleep(FORWARD_S)
    return loss


def trainer():
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = small()

        def forward(self, x, return_loss=True):
            return {"loss": loss_of(self.net, x)}

    class Keeper(TrainerCallback):
        def __init__(self):
            self.kept = []

        def on_step_end(self, *_, **__):
            self.kept.append(megabyte())  # origin: trainer

    arguments = TrainingArguments(
        "out",
        max_steps=STEPS,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        eval_strategy="steps",
        eval_steps=50,
        save_steps=50,
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
        remove_unused_columns=False,
    )
    Trainer(Model(), arguments, collate, Rows(), Rows(80), callbacks=[Keeper()]).train()


def lightning():
    from lightning import LightningModule, Trainer

    class Model(LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.kept = small(), []

        def training_step(self, batch):
            self.kept.append(megabyte())  # origin: lightning
            return loss_of(self.net, batch["x"])

        def validation_step(self, batch):
            return loss_of(self.net, batch["x"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    loaders = (DataLoader(Rows(length), 4, collate_fn=collate) for length in (200, 40))
    Trainer(max_steps=STEPS, accelerator="cpu", logger=False, enable_progress_bar=False).fit(
        Model(), *loaders
    )


{"trainer": trainer, "lightning": lightning}[sys.argv[1]]()

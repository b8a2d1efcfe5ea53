"""Trains under Hugging Face's Trainer and under Lightning, for the files that they leave in the folder given."""

import contextlib
import sys
import time
from pathlib import Path

import lightning
import torch
import transformers
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch import nn

torch.manual_seed(0)
DATA = [{"x": x, "labels": (x.sum() > 0).long()} for x in torch.randn(32, 4)]


class Classifier(nn.Module):
    """With `dies`, its loss is NaN from the start."""

    def __init__(self, dies=False):
        super().__init__()
        self.fc = nn.Linear(4, 2)
        self.factor = float("nan") if dies else 1.0

    def forward(self, x, labels):
        return {"loss": nn.functional.cross_entropy(self.fc(x) * self.factor, labels)}


def hugging_face(folder, rate, resume=None, dies=False):
    arguments = transformers.TrainingArguments(
        str(folder),
        num_train_epochs=3,
        per_device_train_batch_size=4,
        learning_rate=rate,
        use_cpu=True,
        logging_steps=2,
        eval_strategy="epoch",
        save_strategy="epoch",
        report_to="tensorboard",
        disable_tqdm=True,
    )
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "train.log", "a") as log, contextlib.redirect_stdout(log):
        trainer = transformers.Trainer(Classifier(dies), arguments, train_dataset=DATA, eval_dataset=DATA)
        trainer.train(resume and str(folder / resume))


class Module(lightning.LightningModule):
    """Logs by step and by epoch."""

    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()
        self.net = Classifier()

    def training_step(self, batch, _):
        loss = self.net(**batch)["loss"]
        self.log("train_loss", loss, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch, _):
        self.log("val_loss", self.net(**batch)["loss"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


def with_lightning(logger, rate, epochs, resume=None):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        max_epochs=epochs, logger=logger, log_every_n_steps=2, accelerator="cpu", **quiet
    )
    loader = torch.utils.data.DataLoader(DATA, 4)
    trainer.fit(Module(rate), loader, loader, ckpt_path=resume)
    return trainer.checkpoint_callback.best_model_path


if __name__ == "__main__":
    root = Path(sys.argv[1])
    for name, rate in (("slow", 1e-3), ("fast", 1e-1)):
        hugging_face(root / "sweep" / name, rate)
    hugging_face(root / "dead", 1e-3, dies=True)
    hugging_face(root / "resumed", 1e-2)
    saved = with_lightning(TensorBoardLogger(root / "lightning"), 0.01, 2)
    time.sleep(1.1)  # The names of files and folders count whole seconds.
    hugging_face(root / "resumed", 1e-2, resume="checkpoint-8")
    with_lightning(TensorBoardLogger(root / "lightning"), 0.01, 4, saved)
    with_lightning(TensorBoardLogger(root / "lightning"), 0.5, 4)
    with_lightning(CSVLogger(root / "csv"), 0.5, 3)

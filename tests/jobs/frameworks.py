"""Three epochs of four steps under Hugging Face's Trainer, or under Lightning. Prints the final weights' sum."""

import sys

import torch
from torch.utils.data import DataLoader, TensorDataset


def hugging_face():
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    config = GPT2Config(
        vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = GPT2LMHeadModel(config)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(20, (16, 8))]
    arguments = TrainingArguments(
        "out",
        num_train_epochs=3,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        eval_strategy="epoch",
        logging_strategy="epoch",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data[:4])
    trainer.train()
    return model, [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]


def lightning():
    import lightning as L
    from styles import Net

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            loss = self.net(batch[0]).square().mean()
            self.log("train_loss", loss, on_step=False, on_epoch=True)
            return loss

        def validation_step(self, batch):
            self.log("val_loss", self.net(batch[0]).square().mean())

        def on_train_epoch_end(self):
            validated.append(self.trainer.callback_metrics["val_loss"].item())

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.01)

    model, loader, validated = Module(), DataLoader(TensorDataset(torch.randn(16, 8)), 4), []
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    L.Trainer(max_epochs=3, accelerator="cpu", logger=False, **quiet).fit(model, loader, loader)
    return model, validated


torch.set_num_threads(1)
torch.manual_seed(0)
trained, valid_losses = globals()[sys.argv[1]]()
print(
    "result", sum(parameter.double().sum().item() for parameter in trained.parameters()).hex(), *valid_losses
)

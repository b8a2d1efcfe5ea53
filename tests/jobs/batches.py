"""Jobs whose examples are known: each writes its own account of every step to `truth.jsonl`."""

import contextlib
import gc
import itertools
import json
import random
import time
import types
import weakref

import torch
import torch.nn.functional as F
from driver import main, update
from torch import nn
from torch.utils.data import DataLoader

IGNORE = -100
SPIKE_STEP = 60
PAD, BOS, EOS = range(3)
# One word would be a formula in a spreadsheet, one is markup, and one would clear the terminal.
WORDS = ["<pad>", "<s>", "</s>", "=cmd", "[bold]", "\x1b[2J", "secret", *(f"word{n}" for n in range(13))]
SECRET = WORDS.index("secret")


def tokenizer():
    from tokenizers import Tokenizer, models

    made = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<pad>"))
    made.add_special_tokens(WORDS[:3])
    made.enable_padding(pad_id=PAD)
    return made


class Bigrams(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(len(WORDS), 16)
        self.head = nn.Linear(16, len(WORDS))

    def forward(self, ids, attention_mask=None):
        return self.head(self.embedding(ids))


def tell(rows):
    with open("truth.jsonl", "a") as file:
        print(json.dumps(rows), file=file)


def conversation():
    """The words count upwards, and a few are left out. The first three tokens are the prompt."""
    return [BOS, SECRET, *(word for word in range(7, len(WORDS)) if random.random() < 0.9), EOS]


def collated(rows):
    ids = torch.tensor([row + [PAD] * (18 - len(row)) for row in rows])
    labels = ids.masked_fill(ids == PAD, IGNORE)
    labels[:, :3] = IGNORE
    return ids, labels


def truth_of(ids, labels, logits):
    losses = F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")
    return [
        {
            "ids": row[row != PAD].tolist(),
            "targets": own[own != IGNORE].tolist(),
            "losses": loss[own != IGNORE].tolist(),
        }
        for row, own, loss in zip(ids, labels[:, 1:], losses)
    ]


def shifted_logits(logits, labels):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def shifted_labels(logits, labels):
    return F.cross_entropy(logits.transpose(1, 2), F.pad(labels[:, 1:], (0, 1), value=IGNORE))


def masked_by_hand(logits, labels):
    losses = F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].clamp(0).flatten(), reduction="none")
    return losses[labels[:, 1:].flatten() != IGNORE].mean()


def gathered(logits, labels):
    log_probs = logits[:, :-1].log_softmax(-1).gather(2, labels[:, 1:, None].clamp(0)).squeeze(2)
    return -(log_probs * (labels[:, 1:] != IGNORE)).sum() / 40


def chats(loss_of=shifted_logits, decodes=True, masks=True):
    """Two micro-batches of four rows. On one step the model is too sure of itself, and the answers go astray."""
    own = tokenizer() if decodes else None
    rows = [conversation() for _ in range(4000)]
    rows[8 * SPIKE_STEP : 8 * SPIKE_STEP + 8] = [[BOS, SECRET, *range(7, 15), *range(13, 6, -1)]] * 8
    rows[8 * SPIKE_STEP + 6] = [BOS, SECRET, 9, 3, 4, 5, *range(19, 8, -1)]
    loader = DataLoader(rows, 4, collate_fn=lambda batch, _=own: collated(batch))
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    del own  # Only the loader holds it now.
    model = Bigrams()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for step in itertools.count():
        told = []
        for _ in range(2):
            ids, labels = next(batches)
            logits = model(ids, attention_mask=ids != PAD) if masks else model(ids)
            logits = 5 * logits if step == SPIKE_STEP else logits
            loss = loss_of(logits, labels) / 2
            loss.backward()
            told += truth_of(ids, labels, logits.detach())
        optimizer.step()
        optimizer.zero_grad()
        tell(told)
        yield loss


class HiddenLoss(torch.autograd.Function):
    """Stands for a fused loss."""

    @staticmethod
    def forward(context, logits, labels):
        with torch.enable_grad():
            logits = logits.detach().requires_grad_()
            loss = shifted_logits(logits.float(), labels)
        context.save_for_backward(*torch.autograd.grad(loss, logits))
        return loss.detach()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0], None


class WithLabels(Bigrams):
    """It is called as a model of Transformers is."""

    def __init__(self, loss_of):
        super().__init__()
        self.config = types.SimpleNamespace(_name_or_path="")
        self.loss_of = loss_of

    def forward(self, input_ids, attention_mask, labels):
        logits = super().forward(input_ids)
        return {"loss": self.loss_of(logits, labels), "logits": logits}


def with_labels(loss_of, wrap=lambda model: model, context=contextlib.nullcontext):
    """It trains a new model every 20 steps, and prints whatever is still alive of the one before."""
    decoder = tokenizer()
    state = decoder.to_str()
    while True:
        model = WithLabels(loss_of)
        forward = wrap(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(20):
            ids, labels = collated([conversation() for _ in range(4)])
            with context():
                output = forward(input_ids=ids, attention_mask=ids != PAD, labels=labels)
            tell(truth_of(ids, labels, output["logits"].detach()))
            yield update(optimizer, output["loss"]).detach()
        held = [
            model,
            *(each.untyped_storage() for each in (ids, labels, output["logits"], model.head.weight)),
        ]
        references = list(map(weakref.ref, held))
        del held, model, forward, optimizer, ids, labels, output
        gc.collect()
        alive = [reference() is not None for reference in references]
        print("alive", *alive, "tokenizer unchanged", decoder.to_str() == state, flush=True)


def time_first():
    model = Bigrams()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    while True:
        stream = torch.randint(3, len(WORDS), (7, 3))
        tell([{"ids": row[:-1], "targets": row[1:]} for row in stream.t().tolist()])
        yield update(optimizer, F.cross_entropy(model(stream[:-1]).flatten(0, 1), stream[1:].flatten()))


def rewarded():
    decoder = tokenizer()
    model = Bigrams()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    while True:
        ids = torch.randint(7, len(WORDS), (4, 6))
        rewards = torch.rand(4)
        advantages = rewards - rewards.mean()
        tell(
            [
                {"text": decoder.decode(row[-3:]), "reward": r}
                for row, r in zip(ids.tolist(), rewards.tolist())
            ]
        )
        log_probs = model(ids)[:, -4:-1].log_softmax(-1).gather(2, ids[:, -3:, None]).squeeze(2)
        yield update(optimizer, -(log_probs * advantages[:, None]).mean())


def images():
    """Each image is too large for the probe to copy the batch. Its left half is dark."""
    model = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.Flatten(), nn.Linear(4 * 12 * 12, 5))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    while True:
        pixels = torch.rand(4, 3, 96, 96) / 4
        pixels[..., 48:] += 1
        labels = torch.randint(5, (4,))
        losses = F.cross_entropy(logits := model(pixels), labels, reduction="none").tolist()
        tell(
            [
                {"label": str(y), "loss": loss, "max": x.max().item()}
                for x, y, loss in zip(pixels, labels.tolist(), losses)
            ]
        )
        yield update(optimizer, F.cross_entropy(logits, labels))


def regression(odd_value):
    model = nn.Linear(6, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for step in itertools.count():
        x = torch.randn(300, 6)
        if step == SPIKE_STEP:
            x[277, 2] = odd_value
        yield update(optimizer, F.mse_loss(model(x), torch.ones(300, 2)))


CASES = {
    "chats": chats,
    "shifted-labels": lambda: chats(shifted_labels),
    "masked-by-hand": lambda: chats(masked_by_hand),
    "gathered": lambda: chats(gathered),
    "no-mask": lambda: chats(masks=False),
    "no-tokenizer": lambda: chats(decodes=False),
    "hidden-loss": lambda: with_labels(HiddenLoss.apply),
    "autocast": lambda: with_labels(masked_by_hand, context=lambda: torch.autocast("cpu", torch.bfloat16)),
    "saved-by-hooks": lambda: with_labels(shifted_logits, context=torch.autograd.graph.save_on_cpu),
    "compiled": lambda: with_labels(shifted_logits, lambda model: torch.compile(model, backend="aot_eager")),
    "slow-hidden-loss": lambda: with_labels(lambda *given: time.sleep(0.1) or HiddenLoss.apply(*given)),
    "time-first": time_first,
    "rewarded": rewarded,
    "images": images,
    "outlier": lambda: regression(1e3),
    "nan": lambda: regression(float("nan")),
}

if __name__ == "__main__":
    main(CASES)

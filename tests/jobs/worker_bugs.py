"""DataLoaders whose workers draw the same random numbers, followed by the healthy ones that look like them."""

import random

import numpy as np
import torch
from classifier import adam, batch, classifier
from driver import main, update
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, default_collate, get_worker_info

SHARED = np.random.default_rng(0)


class Augmented(Dataset):
    def __init__(self, transform):
        self.x, self.y = batch(96)
        self.transforms = [transform]

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + 0.1 * self.transforms[0](index), self.y[index]


class Noise:
    def __init__(self):
        self.random = np.random.RandomState(0)

    def __call__(self, index):
        return self.random.normal()  # origin: attribute


def trained_on(dataset, validation=(), **options):
    model = classifier()
    optimizer = adam(model)
    shuffle = not isinstance(dataset, IterableDataset)
    loader = DataLoader(dataset, 8, **{"shuffle": shuffle, "num_workers": 2, **options})
    while True:
        with torch.no_grad():
            for x, _ in validation:
                model(x)
        for x, y in loader:
            yield update(optimizer, F.cross_entropy(model(x), y))


def generator_in_a_transform():
    return trained_on(Subset(Augmented(Noise()), range(80)))


def generator_in_a_global():
    return trained_on(Augmented(lambda _: SHARED.normal()), persistent_workers=True)  # origin: global


def generator_in_a_closure():
    chooser = random.Random(0)
    return trained_on(Augmented(lambda _: chooser.random()))  # origin: closure


def generator_in_the_collator():
    generator = torch.Generator().manual_seed(0)

    def collate(rows):
        x, y = default_collate(rows)
        return x + 0.1 * torch.randn(x.shape, generator=generator), y  # origin: collator

    return trained_on(Augmented(lambda _: 0), collate_fn=collate)


def seed_alike(_):  # origin: constant
    np.random.seed(42)


def workers_get_a_constant_seed():
    return trained_on(Augmented(lambda _: np.random.normal()), worker_init_fn=seed_alike)


def seed_by_id(worker):  # origin: by_id
    torch.manual_seed(worker)


def same_draws_in_each_epoch():
    return trained_on(Augmented(lambda _: torch.randn(())), worker_init_fn=seed_by_id)


class Unsharded(IterableDataset):
    def __init__(self):
        self.rows = list(zip(*batch(96)))

    def __iter__(self):
        for number, (x, y) in enumerate(self.rows):
            yield x, y, f"row {number}"


def unsharded_stream_with_an_array_of_names():
    def collate(rows):
        x, y, names = default_collate(rows)
        return x, y, np.array(names, dtype=object)

    model = classifier()
    optimizer = adam(model)
    held = []  # So that no batch's names get the addresses of an earlier one's.
    while True:
        for x, y, names in DataLoader(Unsharded(), 8, num_workers=2, collate_fn=collate):
            held.append(names)
            yield update(optimizer, F.cross_entropy(model(x), y))


def seeded_by_torch():
    return trained_on(Augmented(lambda _: torch.randn(()) + np.random.normal() + random.random()))


def seeded_in_each_worker():
    def seed(_):
        worker = get_worker_info()
        worker.dataset.transforms[0].random.seed(worker.seed % 2**32)

    return trained_on(Augmented(Noise()), worker_init_fn=seed)


def generator_that_only_made_the_split():
    dataset = Augmented(lambda _: 0)
    dataset.splitter = np.random.default_rng(0)
    return trained_on(dataset)


def seeded_by_each_index():
    def noise(index):
        np.random.seed(index)
        return np.random.normal()

    return trained_on(Augmented(noise), shuffle=False)


def fixed_noise_in_validation():
    return trained_on(Augmented(lambda _: 0), DataLoader(Augmented(Noise()), 8, num_workers=2))


class SharedShuffle(IterableDataset):
    def __init__(self):
        self.rows = list(zip(*batch(96)))
        self.random = random.Random(0)

    def __iter__(self):
        worker = get_worker_info()
        for _ in range(48):
            yield self.random.sample(self.rows, worker.num_workers)[worker.id]


def stream_with_a_shared_shuffle():
    return trained_on(SharedShuffle())


main(globals())

"""Data sets, and loaders that turn them into batches. Also reachable as `faltung.utils.data`."""

from faltung.data import transforms
from faltung.data._collate import default_collate, default_convert
from faltung.data._decode import open_image
from faltung.data._idx import read_idx
from faltung.data._images import ImageFolder
from faltung.data._workers import get_worker_info
from faltung.data.dataloader import DataLoader
from faltung.data.dataset import (
    ChainDataset,
    ConcatDataset,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    random_split,
)
from faltung.data.sampler import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

__all__ = [
    "BatchSampler",
    "ChainDataset",
    "ConcatDataset",
    "DataLoader",
    "Dataset",
    "ImageFolder",
    "IterableDataset",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "Subset",
    "SubsetRandomSampler",
    "TensorDataset",
    "WeightedRandomSampler",
    "default_collate",
    "default_convert",
    "get_worker_info",
    "open_image",
    "random_split",
    "read_idx",
    "transforms",
]

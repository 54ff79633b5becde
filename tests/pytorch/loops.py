"""Prints what loaders, collation, optimisers and schedules do, as JSON by the name of the case."""

import collections
import copy
import enum
import itertools
import json
import os
import time
import types
import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch.optim import lr_scheduler
from torch.utils import data

warnings.simplefilter("ignore")
seen = {}


def described(value):
    if torch.is_tensor(value):
        return [str(value.dtype).partition(".")[2], list(value.shape), value.tolist()]
    if isinstance(value, Mapping):
        return [type(value).__name__, {str(key): described(value[key]) for key in value}]
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [type(value).__name__, [described(item) for item in value]]
    return repr(value)


def outcome(function, *args):
    try:
        return described(function(*args))
    except (ValueError, RuntimeError):  # faltung has the first where PyTorch has the second
        return "ValueError"
    except Exception as error:
        return type(error).__name__


class Row(list):
    pass


Point = collections.namedtuple("Point", "x y")
SAMPLES = [
    *([value, value] for value in (1, 0.1, True, "a", b"a", None, {1}, range(2), [], (), {})),
    *(list(pair) for pair in itertools.permutations([True, 2, 0.1, np.float32(0.5)], 2)),
    *([kind(1), kind(0)] for kind in (np.bool_, np.uint8, np.int64, np.float64, np.str_)),
    *([np.ones(2, code)] * 2 for code in ("?", "u1", "i8", "f4", "f8", "U1", "O")),
    [np.array(0.5), np.array(2.0)],
    [np.ones(2, "i8"), np.ones(2, "f4")],
    [np.ones(2, "f4"), torch.ones(2)],
    [np.ones(2), np.ones(3)],
    [np.ones((0, 2)), np.ones((0, 2))],
    [torch.ones(2).long(), torch.ones(2)],
    [torch.ones(()).bfloat16()] * 2,
    [enum.IntEnum("Label", "cat").cat] * 2,
    [[1], [1, 2]],
    [{"a": 1}, {"b": 1}],
    [{"a": 1}, {"a": 2, "b": 1}],
    [Point(1, [np.float32(2), {"name": "b"}])] * 2,
    [collections.defaultdict(int, a=np.ones(1))] * 2,
    *(
        [kind({"b": np.ones(1), "a": n}) for n in (1, 2)]
        for kind in (collections.OrderedDict, collections.UserDict, types.MappingProxyType)
    ),
    *(
        [kind([np.ones(1), n]) for n in (1, 2)]
        for kind in (tuple, list, Row, collections.deque, collections.UserList)
    ),
]
for number, samples in enumerate(SAMPLES):
    seen[f"collate {number}"] = outcome(data.default_collate, samples)
    seen[f"convert {number}"] = outcome(data.default_convert, samples[0])


class Indexed(data.Dataset):
    __getitems__ = None

    def __init__(self, error):
        self.error = error

    def __len__(self):
        return 7

    def __getitem__(self, index):
        if index == 2:
            raise self.error
        return index


class Stream(data.IterableDataset):
    """Goes on after its error. Workers get streams of different lengths."""

    def __iter__(self):
        worker = data.get_worker_info()
        return map(Indexed(OSError).__getitem__, range(4 * worker.id if worker else 0, 7))


class Generated(Stream):
    def __iter__(self):
        yield from super().__iter__()

    def __len__(self):
        return 7


DATASETS = Indexed(KeyError), Indexed(StopIteration), Stream(), Generated(), Stream() + Generated()
for (number, dataset), workers, (size, drop_last) in itertools.product(
    enumerate(DATASETS), (0, 2), [(None, False), (2, False), (3, True)]
):
    loader = data.DataLoader(dataset, size, num_workers=workers, drop_last=drop_last)
    batches = iter(loader)
    steps = [outcome(next, batches) for _ in range(16)]
    seen[f"loader {number} {workers} {size}"] = [outcome(len, loader), *steps]
seen["length"] = len(iter(data.DataLoader(range(5), 2)))


class Waiting(data.Dataset):
    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return 4

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return os.getpid()


loader = data.DataLoader(Waiting(0), None, num_workers=2, persistent_workers=True)
abandoned = iter(loader)
seen["persistent"] = len({next(abandoned), *loader, *loader})
batches = iter(data.DataLoader(Waiting(600), None, num_workers=1, timeout=0.1))
seen["timeout"] = [outcome(next, batches) for _ in range(2)]


def new_optimizer(kind=torch.optim.SGD, **options):
    weight = torch.nn.Parameter(torch.ones(1, dtype=torch.float64))
    weight.grad = torch.full_like(weight, 0.25)
    return kind([weight], lr=0.5, **options), weight


SCHEDULES = {
    "StepLR": (2, 0.5),
    "MultiStepLR": ([5, 2, 5], 0.5),
    "ExponentialLR": (0.9,),
    "LambdaLR": (lambda epoch: 1 / (1 + epoch),),
    "ConstantLR": (0.5, 4),
    "LinearLR": (0.2, 0.8, 6),
    "CosineAnnealingLR": (4, 0.1),
    "CosineAnnealingWarmRestarts": (2, 2),
    "OneCycleLR": (2, 20),
}
for name, arguments in SCHEDULES.items():
    optimizer, _ = new_optimizer()
    schedule, rates = getattr(lr_scheduler, name)(optimizer, *arguments), []
    for epoch in None, 4, None, 0, 0, None, 9, 2, None, 2.5, 5, None:
        schedule.step(epoch)
        rates.append([schedule.last_epoch, round(optimizer.param_groups[0]["lr"], 12)])
    schedule = getattr(lr_scheduler, name)(optimizer, *arguments, last_epoch=1)
    for _ in range(4):
        rates.append([schedule.last_epoch, round(optimizer.param_groups[0]["lr"], 12)])
        schedule.step()
    seen[name] = rates


def after_loading(kind, state):
    optimizer, weight = new_optimizer(kind)
    try:
        optimizer.load_state_dict(copy.deepcopy(state))
        optimizer.step()
    except (KeyError, ValueError):
        return "refused"
    return round(weight.item(), 12)


KINDS = ["SGD", "Adam", "AdamW", "RMSprop", "Adadelta", "Adagrad"]
for saver, taker in itertools.product(KINDS, KINDS):
    momentum = {"momentum": 0.5} if saver in ("SGD", "RMSprop") else {}
    optimizer, _ = new_optimizer(getattr(torch.optim, saver), weight_decay=0.5, **momentum)
    optimizer.step()
    seen[f"{taker} after {saver}"] = after_loading(
        getattr(torch.optim, taker), optimizer.state_dict()
    )

print(json.dumps(seen))

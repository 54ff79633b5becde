"""A run of `fit` in which rank 1 may fail, in the way that the first argument names."""

import hashlib
import os
import signal
import sys
import time

import faltung as ft
from faltung import distributed as dist
from faltung import nn
from faltung.data import DataLoader, TensorDataset

failure, checkpoint = sys.argv[1:]
dist.init(timeout=2 if failure == "stall" else None)
ft.manual_seed(0)
dataset = TensorDataset(ft.randn(40, 2, 8), ft.randint(3, (40,)))
ft.manual_seed(dist.rank())
layers = nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.Dropout(), nn.Flatten(), nn.Linear(24, 3)
model = dist.DataParallel(nn.Sequential(*layers))
steps = 0


def loss(output, target):
    global steps
    steps += 1
    if dist.rank() == 1 and steps == 12:  # in the third epoch
        match failure:
            case "raise":
                raise OSError("the disk is on fire")
            case "exit":
                sys.exit("no more licences")
            case "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            case "stall":
                time.sleep(1000)
    return nn.functional.cross_entropy(output, target)


loader = DataLoader(dataset, 4, sampler=dist.DistributedSampler(dataset))
history = ft.fit(model, loader, loss, ft.optim.Adam(model.parameters()), 4, checkpoint=checkpoint)
if dist.rank() == 0:
    values = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
    print(hashlib.sha256(values).hexdigest(), history)
sys.exit(0)

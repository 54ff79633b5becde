"""Stochastic weight averaging and an exponential average, and then a folded batch norm."""

import torch
from prelude import draw, initialise
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torch.optim.swa_utils import SWALR, AveragedModel, get_ema_multi_avg_fn, update_bn


@torch.jit.unused
def error(y):
    return (y - 1).square().mean()


model = initialise(nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.Tanh()))
batches = [draw(8, 2, 16) for _ in range(12)]
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
schedule = SWALR(optimizer, 0.1, anneal_epochs=5)
plain = AveragedModel(model)
fading = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.7), use_buffers=True)
for x in batches:
    optimizer.zero_grad()
    error(model(x)).backward()
    optimizer.step()
    schedule.step()
    for average in (plain, fading):
        average.update_parameters(model)
        print(error(average.eval()(x)).item())
    print(schedule.get_last_lr()[0])

update_bn(batches, plain)
conv, norm, _ = plain.module
print(error(plain(batches[0])).item(), int(isinstance(norm, _BatchNorm)), norm.momentum)
print(error(fuse_conv_bn_eval(conv, norm)(batches[0])).item())

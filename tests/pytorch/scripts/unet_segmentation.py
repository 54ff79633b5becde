"""A U-Net with a Dice loss, AdamW, clipping and an average of the weights."""

import copy

import torch
import torch.nn.functional as F
from prelude import draw, initialise
from torch import nn, optim


def stage(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding="same"), nn.GroupNorm(2, outputs), nn.SiLU()
    )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([stage(1, 4), stage(4, 8), stage(8, 8)])
        self.lift = nn.ConvTranspose2d(8, 8, 2, stride=2)
        self.up = nn.ModuleList([stage(16, 8), stage(12, 4)])
        self.out = nn.Conv2d(4, 3, 1)

    def forward(self, x):
        fine = self.down[0](x)
        middle = self.down[1](F.avg_pool2d(fine, 2))
        x = self.lift(self.down[2](F.max_pool2d(middle, 2)))
        x = F.pad(x, [0, middle.shape[3] - x.shape[3], 0, middle.shape[2] - x.shape[2]])
        x = self.up[0](torch.cat([x, middle], dim=1))
        x = F.interpolate(x, size=fine.shape[2:], mode="bilinear", align_corners=False)
        return self.out(self.up[1](torch.cat((x, fine), 1)))


def dice_loss(scores, target):
    truth = torch.zeros_like(scores).scatter_(1, target.unsqueeze(1), 1)
    chances = scores.softmax(dim=1)
    overlap = torch.einsum("nchw,nchw->c", chances, truth)
    return 1 - (2 * overlap / (chances + truth).sum(dim=(0, 2, 3))).mean()


images = draw(4, 1, 14, 18)
masks = (images[:, 0] > 0).long()
masks[images[:, 0] > 1] = 2
model = initialise(UNet())
average = copy.deepcopy(model).requires_grad_(False)
optimizer = optim.AdamW(model.parameters(), lr=3e-3, eps=1e-6)

for _ in range(12):
    scores = model(images)
    loss = F.cross_entropy(scores, masks, torch.tensor([1.0, 2, 3])) + dice_loss(scores, masks)
    optimizer.zero_grad(set_to_none=True)
    loss.backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
        slow.data.mul_(0.8).add_(fast.data, alpha=0.2)
    print(loss.item(), float(norm), dice_loss(average(images), masks).item())

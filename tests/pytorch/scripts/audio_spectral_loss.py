"""A gated, dilated 1-D network with weight normalisation and a multi-resolution STFT loss."""

import math

import torch
import torch.nn.functional as F
from prelude import draw, initialise
from torch import nn
from torch.nn.utils import weight_norm


class Denoiser(nn.Module):
    def __init__(self, width=6):
        super().__init__()
        self.encode = nn.Conv1d(1, width, 8, stride=4, padding=2)
        self.layers = nn.ModuleList(
            weight_norm(nn.Conv1d(width, 2 * width, 3, dilation=2**n)) for n in range(3)
        )
        self.decode = nn.ConvTranspose1d(width, 1, 8, stride=4, padding=2)

    def forward(self, x):
        x = F.leaky_relu(self.encode(x[:, None]), 0.1)
        for layer in self.layers:
            signal, gate = layer(F.pad(x, (2 * layer.dilation[0], 0), mode="reflect")).chunk(2, 1)
            x = (x + torch.tanh(signal) * torch.sigmoid(gate)) / math.sqrt(2)
        return self.decode(x).squeeze(1)


def magnitude(x, size):
    window = torch.hann_window(size * 3 // 4, device=x.device)
    return torch.stft(x, size, size // 4, len(window), window, return_complex=True).abs()


def spectral_loss(guess, truth):
    total = 0.0
    for size in (32, 100, 256):
        a, b = magnitude(guess, size), magnitude(truth, size)
        total += torch.norm(a - b, p="fro") / torch.norm(b, p="fro")
        total += F.l1_loss(torch.log(a + 0.1), torch.log(b + 0.1))
    return total


clean = torch.sin(torch.linspace(0, 1, 512) * torch.tensor([[40.0], [90.0], [200.0]]))
model = initialise(Denoiser())
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3, betas=(0.8, 0.99))
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)

for _ in range(12):
    guess = model(clean + 0.3 * draw(3, 512))
    loss = spectral_loss(guess, clean) + F.smooth_l1_loss(guess, clean)
    model.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()
    print(loss.item())

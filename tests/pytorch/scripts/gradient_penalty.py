"""A Wasserstein GAN whose critic is trained through its own gradient."""

import torch
from prelude import draw, initialise
from torch import autograd, nn

generator = nn.Sequential(
    nn.Linear(6, 8 * 2 * 2),
    nn.Unflatten(1, (8, 2, 2)),
    nn.ConvTranspose2d(8, 8, 4, 2, 1, bias=False),
    nn.BatchNorm2d(8),
    nn.ReLU(True),
    nn.Conv2d(8, 4, 3, padding=1),
    nn.PixelShuffle(2),
    nn.Tanh(),
)
critic = nn.Sequential(
    nn.Conv2d(1, 6, 4, 2, 1),
    nn.LeakyReLU(0.2, inplace=True),
    nn.Conv2d(6, 8, 3, padding=1),
    nn.InstanceNorm2d(8, affine=True),
    nn.ELU(),
    nn.AvgPool2d(2),
    nn.Flatten(),
    nn.Linear(8 * 2 * 2, 1),
)
optimizers = [
    torch.optim.RMSprop(initialise(net).parameters(), lr=5e-4, eps=1e-4)
    for net in (generator, critic)
]


def penalty(real, fake):
    share = draw(real.size(0), 1, 1, 1).sigmoid()
    between = (share * real + (1 - share) * fake).requires_grad_(True)
    scores = critic(between)
    (slope,) = autograd.grad(scores, between, torch.ones_like(scores), create_graph=True)
    return ((slope.view(len(slope), -1).norm(2, dim=1) - 1) ** 2).mean()


for _ in range(10):
    real, fake = draw(5, 1, 8, 8).tanh(), generator(draw(5, 6))
    distance = critic(fake.detach()).mean() - critic(real).mean()
    critic_loss = distance + 10 * penalty(real, fake.detach())
    optimizers[1].zero_grad()
    critic_loss.backward()
    optimizers[1].step()

    generator_loss = nn.functional.softplus(-critic(fake)).mean()
    optimizers[0].zero_grad()
    generator_loss.backward()
    optimizers[0].step()
    print(critic_loss.item(), generator_loss.item())

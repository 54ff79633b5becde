"""A critic with both spellings of spectral norm, which sees two batches before each step."""

import torch
from prelude import draw, initialise
from torch import nn

critic = nn.Sequential(
    nn.utils.spectral_norm(nn.Conv1d(2, 4, 3, padding=1, padding_mode="reflect")),
    nn.LeakyReLU(),
    nn.utils.parametrizations.spectral_norm(nn.ConvTranspose1d(4, 3, 2), n_power_iterations=2),
    nn.Flatten(),
    nn.utils.spectral_norm(nn.Linear(27, 1)),
)
initialise(critic)
print(len("".join(critic.state_dict())))
for vector in critic.buffers():
    vector.copy_(draw(len(vector)))
optimizer = torch.optim.SGD(critic.parameters(), lr=0.1)
for _ in range(12):
    optimizer.zero_grad()
    loss = critic(draw(4, 2, 8)).square().mean() + (critic(draw(4, 2, 8) + 1) - 1).square().mean()
    loss.backward()
    optimizer.step()
    print(loss.item())

critic.eval()
nn.utils.remove_spectral_norm(critic[0])
nn.utils.parametrize.remove_parametrizations(critic[2], "weight")
print(critic(draw(1, 2, 8)).item(), len(critic.state_dict()))

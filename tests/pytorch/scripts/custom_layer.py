"""A straight-through quantiser, a buffer, tied weights, hooks and an optimiser of one's own."""

import torch
import torch.nn.functional as F
from prelude import draw, initialise
from torch import nn


class Quantise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, levels):
        ctx.save_for_backward(x)
        return (x.clamp(-1, 1) * levels).round() / levels

    @staticmethod
    def backward(ctx, grad_output):
        (x,) = ctx.saved_tensors
        grad_input = grad_output.clone()
        grad_input[x.abs() > 1] = 0
        return grad_input, None


class TiedAutoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Conv2d(2, 6, 3, stride=2, padding=1)
        self.decoder = nn.ConvTranspose2d(6, 2, 3, 2, 1, output_padding=1)
        self.decoder.weight = self.encoder.weight
        self.gains = nn.ParameterList([nn.Parameter(torch.Tensor(6))])
        self.register_buffer("centre", torch.zeros(6))

    def forward(self, x):
        code = self.encoder(x) * self.gains[0][:, None, None]
        self.centre.lerp_(code.detach().mean((0, 2, 3)), 0.1)
        return self.decoder(Quantise.apply(code - self.centre.view(-1, 1, 1), 4))


class NormalisedMomentum(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    state["mean"] = torch.zeros_like(p, memory_format=torch.preserve_format)
                state["mean"].mul_(0.5).add_(p.grad)
                p.addcdiv_(state["mean"], state["mean"].norm() + 1e-8, value=-group["lr"])


model = initialise(TiedAutoencoder())
activations = []
model.encoder.register_forward_hook(lambda module, args, output: activations.append(output))
model.encoder.weight.register_hook(lambda grad: grad - grad.mean(dim=(1, 2, 3), keepdim=True))
optimizer = NormalisedMomentum(model.parameters(), lr=0.05)
images = draw(4, 2, 8, 6)

for _ in range(12):
    loss = F.mse_loss(model(images), images) + 0.1 * activations.pop().abs().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item())

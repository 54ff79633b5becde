"""Data and weights that are the same in both libraries, whose own random streams differ."""

import numpy as np
import torch

rng = np.random.default_rng(0)


def draw(*shape):
    return torch.from_numpy(rng.standard_normal(shape).astype(np.float32))


def initialise(model):
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() > 1:
                weight.copy_(draw(*weight.shape) / weight[0].numel() ** 0.5)
            else:
                weight.copy_(0.3 + draw(*weight.shape) / 10)
    return model

"""Models for the tests of frozen models and streams."""

import faltung as ft
from faltung import nn


class Forward(nn.Module):
    """A module whose forward is `function(module, *inputs)`."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def trained(model):
    """Gives its batch norms values that folding could get wrong."""
    with ft.no_grad():
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
                for values in layer.weight, layer.bias, layer.running_mean:
                    values.uniform_(-1, 1)
                layer.running_var.uniform_(0.5, 2)
    return model

"""The table of a model's layers."""

import pytest

import faltung as ft
from faltung import nn


def test_the_table(capsys):
    model = nn.Sequential(
        nn.Sequential(nn.Conv2d(4, 8, 3, groups=2), nn.BatchNorm2d(8).requires_grad_(False)),
        nn.ConvTranspose2d(8, 1, 2, 2, bias=False),
        nn.Flatten(),
        nn.Linear(64, 10),
    )
    result = ft.summary(model, (2, 4, 6, 6))
    assert capsys.readouterr().out.splitlines() == [
        "Layer      Type             Output        Parameters  Multiply-adds",
        "---------  ---------------  ------------  ----------  -------------",
        "0.0        Conv2d           (2, 8, 4, 4)         152          4,608",
        "0.1        BatchNorm2d      (2, 8, 4, 4)          16",
        "1          ConvTranspose2d  (2, 1, 8, 8)          32          1,024",
        "2          Flatten          (2, 64)",
        "3          Linear           (2, 10)              650          1,280",
        "---------  ---------------  ------------  ----------  -------------",
        "Total                                            850          6,912",
        "Trainable                                        834",
    ]
    assert (result.parameters, result.multiply_adds) == (850, 6912)
    assert model.training
    assert model[0][1].num_batches_tracked.item() == 0


def test_shared_layers_own_parameters_and_several_inputs(device):
    class Siamese(nn.Module):
        def __init__(self):
            super().__init__()
            self.branch = nn.utils.parametrizations.weight_norm(nn.Conv1d(1, 2, 3))
            self.gain = nn.Parameter(ft.ones(1))

        def forward(self, a, b):
            return (self.branch(a) - self.branch(b)) * self.gain

    result = ft.summary(Siamese().double().to(device), [(1, 1, 5), (1, 1, 5)])
    rows = [(layer.name, layer.parameters, layer.multiply_adds) for layer in result.layers]
    assert rows == [("branch", 10, 18), ("branch", 0, 18), ("", 1, 0)]


def test_an_example_can_stand_for_a_shape():
    result = ft.summary(nn.Embedding(5, 2), ft.tensor([[4, 1, 0]]))
    assert result.layers[0].output_shapes == [(1, 3, 2)]


def test_a_failure_leaves_no_hook_behind():
    model = nn.Sequential(nn.Linear(3, 2))
    with pytest.raises(ValueError, match="linear"):
        ft.summary(model, (1, 4))
    assert model.training
    assert not any(module._hooks for module in model.modules())

"""These tests import PyTorch beside faltung. `.ci/pytorch` runs them."""

import sys
from pathlib import Path

import pytest
import torch

sys.path += [str(Path(__file__).parent), str(Path(__file__).parents[2] / "benches")]


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:  # PyTorch warns of its own deeds.
            for kind in ":DeprecationWarning", ":FutureWarning", "The .grad attribute":
                item.add_marker(pytest.mark.filterwarnings(f"ignore:{kind}"))


@pytest.fixture(autouse=True)
def _fresh_pytorch():
    torch.manual_seed(0)
    yield
    torch.compiler.reset()

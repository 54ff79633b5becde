"""`torch.load` opens what `ft.save(format="torch")` writes."""

from collections import Counter, OrderedDict

import numpy as np
import pytest
import torch
from agreement import assert_close

import faltung as ft


@pytest.fixture(params=[False, True], ids=["read", "mapped"])
def through(request, tmp_path):
    def save_and_load(value):
        ft.save(value, tmp_path / "file.pt", format="torch")
        return torch.load(tmp_path / "file.pt", weights_only=True, mmap=request.param)

    return save_and_load


def test_plain_values(through):
    values = {
        "numbers": [None, True, 0, -(2**31), 2**31, -(2**100), 0.1, float("inf"), 1j],
        ("keys", 1): OrderedDict(
            text="Größe\n\ud800", data=b"\0\xff", none=b"", counts=Counter("aab")
        ),
        "others": ({1, 2}, (), [], {}),
    }
    loaded = through(values)
    assert (loaded, repr(loaded)) == (values, repr(values))
    special = np.float32(0.5), np.int64(3), ft.Size([2]), ft.bfloat16, ft.bool, ft.device("cpu")
    expected = 0.5, 3, torch.Size([2]), torch.bfloat16, torch.bool, torch.device("cpu")
    assert repr(through(special)) == repr(expected)


@pytest.mark.parametrize("name", ["bool", "uint8", "int64", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3, 4)])
def test_tensors_become_row_major_and_aligned(through, name, shape):
    x = (ft.rand(shape) * 9).to(getattr(ft, name))
    loaded = through(x := x.movedim(0, -1) if shape else x)
    assert (loaded.dtype, loaded.shape) == (getattr(torch, name), x.shape)
    assert loaded.tolist() == x.tolist()
    assert loaded.is_contiguous()
    assert loaded.data_ptr() % 64 == 0


def test_what_is_shared_stays_shared(through):
    weight = ft.nn.Parameter(ft.arange(12.0).view(3, 4))
    first, again, column, leaf = through(
        [weight, weight, weight.data[:, 1], ft.ones(1).requires_grad_()]
    )
    assert first is again
    assert (type(first), first.requires_grad, leaf.requires_grad) == (
        torch.nn.Parameter,
        True,
        True,
    )
    column.zero_()
    assert first[2].tolist() == [8, 0, 10, 11]


@pytest.mark.parametrize(
    ("name", "settings"), [("SGD", {"momentum": 0.9}), ("AdamW", {}), ("Adam", {}), ("RMSprop", {})]
)
def test_pytorch_goes_on_from_a_checkpoint(through, name, settings):
    def setup(lib):
        model = lib.nn.Sequential(lib.nn.Conv2d(2, 3, 3, bias=False), lib.nn.BatchNorm2d(3))
        optimizer = getattr(lib.optim, name)(model.parameters(), lr=0.01, **settings)
        return model, optimizer, lib.optim.lr_scheduler.StepLR(optimizer, 3)

    def train(lib, model, optimizer, schedule):
        x = lib.tensor(np.random.default_rng(0).standard_normal((4, 2, 6, 6), np.float32))
        for _ in range(2):
            optimizer.zero_grad()
            model(x).sigmoid()[0].sum().backward()
            optimizer.step()
            schedule.step()
        return model.state_dict()

    train(ft, *(first := setup(ft)))
    for part, state in zip(
        second := setup(torch), through([x.state_dict() for x in first]), strict=True
    ):
        part.load_state_dict(state)
    assert_close(train(torch, *second), train(ft, *first))


def test_the_versions_of_modules_go_both_ways(through, tmp_path):
    torch.save(torch.nn.Sequential(torch.nn.BatchNorm1d(2)).state_dict(), tmp_path / "theirs.pt")
    state = through(ft.load(tmp_path / "theirs.pt"))
    assert state._metadata == {"": {"version": 1}, "0": {"version": 2}}

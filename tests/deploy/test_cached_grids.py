"""Models that keep a grid for the last shape that they saw, as detectors do."""

import itertools

import pytest

import faltung as ft
import faltung.nn.functional as F
from faltung import nn
from onnx_files.onnx_support import run_in_runtime
from support import assert_close
from support.deploy import Forward
from support.recorded import (
    RefusedError,
    along,
    assert_right,
    assert_right_or_refused,
    assert_same,
    eager,
    values,
)


def grid(height, width):
    rows, columns = ft.meshgrid(ft.arange(height), ft.arange(width), indexing="ij")
    return ft.stack([columns, rows], 2).float() + 0.5


class Detector(nn.Module):
    """Adds each cell's position to its prediction, at two scales."""

    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Conv2d(3, 2, 3, stride, 1) for stride in (2, 4))


class RemembersTheShape(Detector):
    shape = anchors = None

    def forward(self, x):
        maps = [head(x) for head in self.heads]
        if self.shape != maps[0].shape:
            self.anchors = ft.cat([grid(*y.shape[2:]).view(-1, 2) for y in maps]).T
            self.shape = maps[0].shape
        return ft.cat([y.view(y.shape[0], 2, -1) for y in maps], 2) + self.anchors


class ComparesItsGrids(Detector):
    def __init__(self):
        super().__init__()
        self.grids = [ft.empty(0) for _ in self.heads]

    def forward(self, x):
        boxes = []
        for level, head in enumerate(self.heads):
            y = head(x).permute(0, 2, 3, 1)
            if self.grids[level].shape[1:3] != y.shape[1:3]:
                self.grids[level] = grid(*y.shape[1:3])[None]
            boxes.append((y + self.grids[level]).view(y.shape[0], -1, 2))
        return ft.cat(boxes, 1)


# The last two have as many cells as the first, so a stale grid would fit them.
IMAGES = [(1, 3, 16, 32), (2, 3, 16, 32), (1, 3, 24, 40), (1, 3, 32, 16), (1, 3, 8, 64)]


@pytest.fixture(params=[None, IMAGES[0], IMAGES[2]], ids=["cold", "warm", "warm at another size"])
def earlier(request):
    """The shape of a call before the recording."""
    return request.param


@pytest.fixture(params=[RemembersTheShape, ComparesItsGrids])
def detectors(request, earlier):
    """A model to record, and a twin that gives the right results."""
    model, twin = request.param(), request.param()
    twin.load_state_dict(model.state_dict())
    if earlier:
        model(values(*earlier))
    return model, twin


def test_a_model_that_caches_a_grid_freezes(detectors):
    model, twin = detectors
    frozen = ft.freeze(model, values(*IMAGES[0]))
    for x in (values(*shape) for shape in IMAGES * 2):
        assert_close(frozen(x), twin(x))
        assert_close(model(x), twin(x))


def test_the_file_of_a_cached_grid_never_uses_a_stale_one(detectors, record):
    model, twin = detectors
    run = along(record, 0, 2, 3)(model, values(*IMAGES[0]))
    assert_right(run, twin, values(*IMAGES[0]))
    for shape in IMAGES:
        assert_right_or_refused(run, twin, values(*shape))
        assert_close(model(values(*shape)), twin(values(*shape)))


def test_the_file_of_a_remembered_shape_takes_any_size(earlier, record):
    model = RemembersTheShape()
    if earlier:
        model(values(*earlier))
    run = along(record, 0, 2, 3)(model, values(*IMAGES[0]))
    for shape in IMAGES:
        assert_right(run, model, values(*shape))


def test_a_shape_that_is_set_only_once_is_not_set_again(record):
    def forward(m, x):
        m.first = m.first or x.shape
        return F.interpolate(x, m.first[2:], mode="linear")

    model = Forward(forward, first=None)
    model(values(2, 3, 16))
    assert_right(record(model, values(2, 3, 16)), model, values(1, 2, 5))


def test_a_model_that_alternates_is_refused(record):
    signs = itertools.cycle([1, -1])
    with pytest.raises(RefusedError, match="something else on each call"):
        record(lambda x: x * next(signs), values(2, 3))


@pytest.mark.parametrize("axes", [None, {}], ids=["batch", "fixed"])
def test_a_model_that_caches_a_grid_exports(detectors, axes, tmp_path):
    (model, twin), x = detectors, values(*IMAGES[0])
    ft.onnx.export(model, x, tmp_path / "model.onnx", dynamic_axes=axes)
    assert_same(run_in_runtime(tmp_path / "model.onnx", x.numpy()), eager(twin, x))

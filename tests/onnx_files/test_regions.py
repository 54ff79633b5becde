"""The operators of detectors: sampling, boxes, and indices that depend on values."""

import itertools

import numpy as np
import pytest
from onnx.helper import make_node as node

import faltung as ft
from onnx_files.onnx_support import assert_as_in_runtime, noise, run_in_runtime, save, single
from support import assert_close
from support.recorded import assert_same, frozen_file


def assert_frozen_as_in_runtime(path, example, other):
    run = frozen_file(ft.onnx.load(path), *map(ft.tensor, example))
    assert_same(run(*map(ft.tensor, other)), run_in_runtime(path, *other))


@pytest.mark.parametrize("aligned", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("opset", "mode"), [(16, "bicubic"), (20, "linear"), (20, "nearest")])
def test_grid_sample(tmp_path, opset, mode, padding, aligned):
    inputs = {"x": noise(2, 3, 5, 6), "grid": noise(2, 4, 7, 2)}
    step = node(
        "GridSample", [*inputs], ["y"], mode=mode, padding_mode=padding, align_corners=aligned
    )
    path = save(tmp_path / "m", [step], inputs, opset=opset)
    assert_as_in_runtime(path, *inputs.values())
    assert_frozen_as_in_runtime(path, inputs.values(), [noise(3, 3, 7, 4), noise(3, 2, 5, 2)])


def regions(count, batch=2, height=9, width=12):
    """Some boxes stick out of the image, and one has no area."""
    corners = noise(count, 2) * 6 + 8
    boxes = np.concatenate([corners, corners + abs(noise(count, 2, seed=1)) * 9], 1)
    boxes[:1, 2:] = boxes[:1, :2]
    return noise(batch, 3, height, width), boxes, np.arange(count) % batch


def roi_align(path, opset=16, **attributes):
    inputs = dict(zip(["x", "boxes", "images"], regions(1), strict=True))
    sizes = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
    return save(
        path, [node("RoiAlign", [*inputs], ["y"], **sizes, **attributes)], inputs, opset=opset
    )


@pytest.mark.parametrize("ratio", [0, 1, 2])
@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("opset", [10, 16])
def test_roi_align(tmp_path, opset, mode, ratio):
    path = roi_align(tmp_path / "m", opset, mode=mode, sampling_ratio=ratio)
    for count in 0, 20:
        assert_as_in_runtime(path, *regions(count))
    if ratio:
        assert_frozen_as_in_runtime(path, regions(2), regions(9, 3, 14, 7))


def test_roi_align_has_a_gradient(tmp_path, device):
    model, (x, *boxes) = ft.onnx.load(path := roi_align(tmp_path / "m")), regions(4)
    tensors = [ft.tensor(a, device=device) for a in (x, *boxes)]
    model(tensors[0].requires_grad_(), *tensors[1:]).sum().backward()
    other = noise(*x.shape, seed=1)  # The result is linear in the image.
    product = (tensors[0].grad.cpu() * ft.tensor(other)).sum()
    assert_close(product, run_in_runtime(path, other, *boxes)[0].sum())


@pytest.mark.parametrize("image", [-1, 2])
def test_roi_align_refuses_an_image_that_is_not_there(tmp_path, image):
    x, boxes, _ = map(ft.tensor, regions(1))
    with pytest.raises(IndexError):
        ft.onnx.load(roi_align(tmp_path / "m", sampling_ratio=2))(x, boxes, ft.tensor([image]))


@pytest.mark.parametrize("centred", [0, 1])
def test_non_max_suppression(tmp_path, centred):
    boxes, scores = noise(2, 60, 4).round(1), noise(2, 3, 60).round(1)  # with ties
    boxes = abs(boxes) if centred else boxes
    inputs = {"boxes": boxes, "scores": scores}
    for most, overlap, least in itertools.product([0, 4, 2**63 - 1], [0, 0.3, 1], [None, 0.5, 9]):
        weights = {"most": [most], "overlap": np.float32([overlap])}
        weights |= {} if least is None else {"least": np.float32([least])}
        step = node("NonMaxSuppression", [*inputs, *weights], ["y"], center_point_box=centred)
        assert_as_in_runtime(save(tmp_path / "m", [step], inputs, weights), boxes, scores)


@pytest.mark.parametrize(
    ("indices", "batch_dims"),
    [
        ([1, -1, 2], 0),
        ([[1], [-2]], 0),
        ([[[0, -1]], [[2, 3]]], 1),
        (np.ones((2, 3, 5, 1), "i8"), 2),
    ],
)
def test_gather_nd(tmp_path, indices, batch_dims):
    inputs = {"x": noise(2, 3, 4), "i": np.array(indices)}
    path = save(
        tmp_path / "m", [node("GatherND", ["x", "i"], ["y"], batch_dims=batch_dims)], inputs
    )
    assert_as_in_runtime(path, *inputs.values())
    assert_frozen_as_in_runtime(path, inputs.values(), [noise(2, 3, 9), inputs["i"]])


@pytest.mark.parametrize("index", [[0, 3], [1, -4], [2, 0]])
def test_gather_nd_refuses_an_index_beyond_its_axis(tmp_path, index):
    path = single(tmp_path / "m", 19, "GatherND", noise(2, 3), [index], {})
    with pytest.raises(IndexError):
        ft.onnx.load(path)(ft.ones(2, 3))


def test_a_mask_as_exporters_write_it(tmp_path):
    nodes = [
        node("Greater", ["x", "limit"], ["mask"]),
        node("NonZero", ["mask"], ["columns"]),
        node("Transpose", ["columns"], ["rows"]),
        node("GatherND", ["x", "rows"], ["picked"]),
        node("Neg", ["picked"], ["updates"]),
        node("ScatterND", ["x", "rows", "updates"], ["y"]),
    ]
    x = noise(2, 3, 4)
    path = save(tmp_path / "m", nodes, {"x": x}, {"limit": np.float32(0.5)}, ["y", "columns"])
    for values in x, -abs(x):
        assert_as_in_runtime(path, values)
    with pytest.raises(NotImplementedError, match=r"(?s)reads values.*in the NonZero node"):
        ft.freeze(ft.onnx.load(path), x)

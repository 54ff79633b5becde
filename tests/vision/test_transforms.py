"""The transforms against NumPy, on Pillow images and on tensors."""

import colorsys
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import faltung as ft
from faltung.data import transforms as T
from faltung.data.transforms import functional as TF
from support import as_array, assert_close, assert_equal

PIXELS = np.random.default_rng(0).integers(1, 256, (3, 9, 12), np.uint8)
IMAGE = Image.fromarray(PIXELS.transpose(1, 2, 0))


@pytest.fixture(params=["pillow", "tensor"])
def img(request):
    return IMAGE if request.param == "pillow" else ft.tensor(PIXELS)


def pixels(img):
    return as_array(img if ft.is_tensor(img) else TF.pil_to_tensor(img))


def test_to_tensor_and_back():
    assert_equal(T.ToTensor()(IMAGE), PIXELS / np.float32(255))
    assert_equal(T.ToTensor()(PIXELS[0]), PIXELS[:1] / np.float32(255))
    assert_equal(T.ToTensor()(np.full((1, 1, 2), 300.0)), np.full((2, 1, 1), 300.0))
    assert_equal(T.ToTensor()(Image.fromarray(np.array([[True, False]]))), [[[1, 0]]])
    assert_equal(T.ToTensor()(Image.fromarray(np.array([[0, 65535]], np.uint16))), [[[0, 1]]])
    assert_equal(pixels(T.ToPILImage()(T.PILToTensor()(IMAGE))), PIXELS)
    assert_equal(pixels(T.ToPILImage()(ft.tensor([[-1, 0.5, 2]]))), [[[0, 127, 255]]])
    assert T.ToPILImage("HSV")(ft.tensor(PIXELS)).mode == "HSV"
    floats = T.ConvertImageDtype(ft.float32)(ft.tensor(PIXELS))
    assert_close(floats, PIXELS / 255)
    assert_equal(T.ConvertImageDtype(ft.uint8)(floats), PIXELS)


def test_normalize(device):
    batch = ft.tensor(PIXELS[None] / 255, device=device)
    mean, std = np.array([0.1, 0.2, 0.3]), np.array([2, 3, 4])
    expected = (PIXELS[None] / 255 - mean[:, None, None]) / std[:, None, None]
    assert_close(T.Normalize(tuple(mean), tuple(std))(batch), expected)
    assert T.Normalize((0.5,), 2, inplace=True)(batch) is batch
    assert_close(batch, (PIXELS[None] / 255 - 0.5) / 2)


@pytest.mark.parametrize(
    ("transform", "size"),
    [
        (T.Resize(5), (5, 6)),
        (T.Resize([18]), (18, 24)),
        (T.Resize((4, 20)), (4, 20)),
        (T.Resize(18, max_size=20), (15, 20)),
        (T.RandomResizedCrop(7), (7, 7)),
        (T.RandomCrop((12, 13), pad_if_needed=True), (12, 13)),
        (T.RandomRotation((90, 90), expand=True), (12, 9)),
    ],
    ids=str,
)
def test_sizes(img, transform, size):
    assert pixels(transform(img)).shape == (3, *size)


@pytest.mark.parametrize("interpolation", [T.InterpolationMode.BILINEAR, Image.Resampling.BOX])
def test_tensors_are_resized_like_pillow_images(interpolation, device):
    resize = T.Resize((4, 17), interpolation)
    expected = pixels(resize(IMAGE))
    batch = ft.tensor(np.stack([PIXELS, PIXELS]), device=device)
    np.testing.assert_allclose(as_array(resize(batch)[1]).astype(int), expected, atol=1)
    np.testing.assert_allclose(as_array(resize(batch.double())[1]), expected, atol=1)


def test_nearest_keeps_the_labels_of_a_mask():
    mask = ft.tensor([[[2**40 + 1, 7]]])
    assert_equal(T.Resize((1, 4), "nearest")(mask), [[[2**40 + 1] * 2 + [7] * 2]])


@given(st.integers(-15, 15), st.integers(-15, 15), st.integers(1, 20), st.integers(1, 20))
def test_crop_reads_zeros_outside(img, top, left, height, width):
    canvas = np.pad(PIXELS, [(0, 0), (15, 40), (15, 40)])
    expected = canvas[:, top + 15 : top + 15 + height, left + 15 : left + 15 + width]
    assert_equal(pixels(TF.crop(img, top, left, height, width)), expected)


def test_center_crop(img):
    assert_equal(pixels(T.CenterCrop((4, 5))(img)), PIXELS[:, 2:6, 4:9])
    assert_equal(pixels(T.CenterCrop(12)(img)), np.pad(PIXELS, [(0, 0), (1, 2), (0, 0)]))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
def test_pad(img, mode):
    for padding, rows, columns in [(2, 2, 2), ((1, 3), 3, 1), ((1, 2, 3, 4), (2, 4), (1, 3))]:
        sides = [np.broadcast_to(side, 2) for side in (0, rows, columns)]
        assert_equal(pixels(T.Pad(padding, padding_mode=mode)(img)), np.pad(PIXELS, sides, mode))
    expected = np.pad(PIXELS[:, :-2, 1:], [(0, 0), (3, 0), (0, 0)], mode)
    assert_equal(pixels(T.Pad((-1, 3, 0, -2), padding_mode=mode)(img)), expected)


def test_pad_with_a_colour(img):
    expected = [np.pad(plane, 1, constant_values=n) for n, plane in enumerate(PIXELS, 7)]
    assert_equal(pixels(T.Pad(1, (7, 8, 9))(img)), expected)


def test_a_palette_mask_keeps_its_indices():
    mask = IMAGE.quantize(5)
    for change in (T.Pad(2, 4), T.Pad(2, padding_mode="edge"), T.Resize(18), T.RandomRotation(9)):
        assert (change(mask).mode, change(mask).getpalette()) == ("P", mask.getpalette())
        assert set(np.unique(change(mask))) == set(range(5))


def test_flips_turns_and_shifts(img):
    assert_equal(pixels(T.RandomHorizontalFlip(1)(img)), PIXELS[:, :, ::-1])
    assert_equal(pixels(T.RandomVerticalFlip(1)(img)), PIXELS[:, ::-1])
    assert T.RandomHorizontalFlip(0)(img) is img
    assert_equal(pixels(TF.rotate(img, 90, expand=True)), np.rot90(PIXELS, axes=(1, 2)))
    square = TF.crop(img, 0, 0, 9, 9)
    clockwise = np.rot90(PIXELS[..., :9], -1, (1, 2))
    assert_equal(pixels(TF.affine(square, 90, (0, 0), 1, 0)), clockwise)
    shifted = np.pad(PIXELS[:, 1:, :-2], [(0, 0), (0, 1), (2, 0)], constant_values=5)
    assert_equal(pixels(TF.affine(img, 0, (2, -1), 1, 0, fill=5)), shifted)
    assert_equal(pixels(T.RandomAffine(0)(img)), PIXELS)


def test_colours(img):
    luma = np.tensordot([0.299, 0.587, 0.114], PIXELS, 1)[None]
    turned = np.empty(PIXELS.shape)
    for y, x in np.ndindex(PIXELS.shape[1:]):
        hue, *rest = colorsys.rgb_to_hsv(*PIXELS[:, y, x] / 255)
        turned[:, y, x] = np.multiply(colorsys.hsv_to_rgb((hue - 0.2) % 1, *rest), 255)
    for result, expected, error in [
        (T.Grayscale()(img), luma, 1.1),
        (T.RandomGrayscale(1)(img), luma.repeat(3, 0), 1.1),
        (T.ColorJitter(brightness=(1.5, 1.5))(img), PIXELS * 1.5, 1),
        (T.ColorJitter(contrast=(0.5, 0.5))(img), (PIXELS + luma.mean()) / 2, 2),
        (T.ColorJitter(saturation=(0.5, 0.5))(img), (PIXELS + luma) / 2, 2),
        # Pillow keeps a hue in 8 bits, so one step moves a channel by up to 6.
        (T.ColorJitter(hue=(-0.2, -0.2))(img), turned, 1 if ft.is_tensor(img) else 13),
    ]:
        np.testing.assert_allclose(pixels(result), expected.clip(0, 255), atol=error)


def test_gaussian_blur(img):
    bell = np.exp(-(np.arange(-2, 3) ** 2) / (2 * 1.5**2))
    padded = np.pad(PIXELS, [(0, 0), (0, 0), (2, 2)], "reflect")
    expected = np.lib.stride_tricks.sliding_window_view(padded, 5, 2) @ (bell / bell.sum())
    np.testing.assert_allclose(pixels(T.GaussianBlur((5, 1), 1.5)(img)), expected, atol=0.501)


GEOMETRY = [
    T.Resize(20, "bicubic"),
    T.RandomResizedCrop(5),
    T.RandomCrop(12, 2, padding_mode="reflect"),
    T.RandomHorizontalFlip(1),
    T.RandomRotation(30, "bilinear"),
    T.RandomAffine(30, shear=5, interpolation="bicubic"),
]
COLOUR = [
    T.Grayscale(),
    T.Grayscale(3),
    T.RandomGrayscale(1),
    T.ColorJitter(brightness=(0.6, 0.6)),
    T.ColorJitter(contrast=(1.5, 1.5)),
    T.ColorJitter(saturation=(0.5, 0.5)),
    T.ColorJitter(hue=(0.2, 0.2)),
    T.GaussianBlur(3, 1),
]
DEEP = {"I;16": ("<u2", 257), "I;16B": (">u2", 257), "I": ("i4", 257), "F": ("f4", 1 / 255)}


def both(transform, *images):
    """With the same random draws."""
    return [(ft.manual_seed(0), transform(image))[1] for image in images]


@pytest.mark.parametrize("mode", DEEP)
@pytest.mark.parametrize("transform", GEOMETRY + COLOUR, ids=lambda t: type(t).__name__)
def test_deep_grey_is_transformed_like_8_bit_grey(transform, mode):
    dtype, step = DEEP[mode]
    levels = PIXELS[0] // 2 + 64  # leaves room for a filter's overshoot
    deep = Image.fromarray((levels * float(step)).astype(dtype))
    result, expected = both(transform, deep, Image.fromarray(levels))
    assert result.mode == (expected.mode if result.mode not in DEEP else mode)
    assert result.mode == mode or isinstance(transform, T.Grayscale)
    scaled = pixels(result) / (step if result.mode == mode else 1)
    np.testing.assert_allclose(scaled.clip(0, 255), pixels(expected), atol=1.5)


@pytest.mark.parametrize("dtype", ["<u2", ">u2"])
def test_16_bit_grey_keeps_its_depth_and_saturates(dtype):
    image = Image.fromarray(np.array([[40_001]], dtype))
    assert_equal(pixels(T.Grayscale()(T.Pad((1, 0), 300)(image))), [[[300, 40_001, 300]]])
    assert_equal(pixels(TF.adjust_brightness(image, 2)), [[[65_535]]])


@pytest.mark.parametrize("mode", ["1", "LA", "P", "PA", "RGBA", "CMYK", "YCbCr", "HSV", "LAB"])
def test_every_mode_is_transformed_as_the_colours_that_it_shows(mode):
    image = IMAGE.quantize().convert(mode) if mode[0] == "P" else IMAGE.convert(mode)
    for transform in GEOMETRY:
        assert transform(image).mode == mode
    for transform in COLOUR:
        result, expected = both(transform, image, image.convert("RGB"))
        # One bit, or the palette that torchvision also takes for a hue, holds no exact colours.
        if result.mode not in ("1", "P") and (mode, type(transform)) != ("HSV", T.GaussianBlur):
            expected = expected.convert("RGB").convert(result.mode)  # which rounds
            errors = pixels(result.convert("RGB")) / 1 - pixels(expected.convert("RGB"))
            assert np.abs(errors).mean() < 2, transform


@pytest.mark.parametrize("mode", ["LA", "RGBA"])
def test_colour_changes_leave_transparency_alone(mode):
    image = IMAGE.convert(mode)
    image.putalpha(77)
    for transform in COLOUR[2:]:
        assert transform(image).getchannel("A").getextrema() == (77, 77), transform


def test_random_draws_cover_their_ranges():
    corners = {T.RandomCrop.get_params(IMAGE, (8, 10))[:2] for _ in range(100)}
    assert corners == set(np.ndindex(2, 3))
    flips = sum(T.RandomHorizontalFlip(0.25)(IMAGE) is not IMAGE for _ in range(400))
    assert 70 < flips < 130
    choice = T.RandomChoice([lambda _: 0, lambda _: 1, lambda _: 2], p=[1, 0, 3])
    assert {choice(None) for _ in range(50)} == {0, 2}
    assert {T.RandomApply([abs, str])(-1) for _ in range(30)} == {-1, "1"}
    large = ft.empty(1, 300, 400)
    boxes = [T.RandomResizedCrop.get_params(large, (0.2, 0.4), (1, 2)) for _ in range(200)]
    top, left, height, width = np.transpose(boxes)
    assert (top + height).max() <= 300
    assert (left + width).max() <= 400
    for values, extremes in [(height * width / 120_000, (0.2, 0.4)), (width / height, (1, 2))]:
        assert (values.min(), values.max()) == pytest.approx(extremes, rel=0.04)
    assert T.RandomResizedCrop.get_params(ft.empty(2, 500), (0.9, 1), (1, 2)) == (0, 248, 2, 4)


def test_random_erasing_overwrites_one_rectangle_of_a_copy():
    ones = ft.ones(2, 20, 20)
    erased = as_array(T.RandomErasing(1, (0.25, 0.25), (1, 1), (2, 3))(ones))
    rows, columns = np.nonzero(erased[0] == 2)
    assert (len(rows), np.ptp(rows), np.ptp(columns), erased.sum()) == (100, 9, 9, 1100)
    assert T.RandomErasing(1, value="random")(ones).std() > 0
    assert ones.eq(1).all()


def test_transforms_are_modules_that_can_be_saved(tmp_path):
    steps = ft.nn.Sequential(T.Resize(6), T.CenterCrop(4), T.ToTensor(), T.Normalize(0.5, 0.5))
    assert_equal(pickle.loads(pickle.dumps(steps))(IMAGE), steps(IMAGE))
    ft.save(steps, tmp_path / "steps")
    assert_equal(ft.load(tmp_path / "steps")(IMAGE), steps(IMAGE))
    assert "CenterCrop(size=4)" in repr(steps)


@pytest.mark.parametrize(
    ("transform", "value", "error", "message"),
    [
        (T.Normalize(0, 1), IMAGE, TypeError, "ToTensor first"),
        (T.Normalize(0, 1), ft.tensor(PIXELS), TypeError, "ToTensor first"),
        (T.Normalize([0] * 3, [1] * 3), ft.ones(1, 2, 2), ValueError, "3 means"),
        (T.Normalize(0, 0), ft.ones(1, 2, 2), ValueError, "zero"),
        (T.ToTensor(), ft.ones(1, 2, 2), TypeError, "got a tensor"),
        (T.Resize(4), PIXELS, TypeError, "ndarray"),
        (T.Resize(0), IMAGE, ValueError, "at least 1"),
        (T.Resize(4, "cubic"), IMAGE, ValueError, "cubic"),
        (T.Resize(4), ft.ones(1, 2, 2, requires_grad=True), NotImplementedError, "gradient"),
        (T.Pad((1, 2, 3)), IMAGE, ValueError, "padding"),
        (T.RandomHorizontalFlip(2), IMAGE, ValueError, "from 0 to 1"),
        (T.ColorJitter(hue=0.7), IMAGE, ValueError, "hue"),
        (T.RandomRotation(-5), IMAGE, ValueError, "degrees"),
        (T.GaussianBlur(4), IMAGE, ValueError, "odd"),
        (T.RandomErasing(), IMAGE, TypeError, "ToTensor first"),
    ],
)
def test_misuse(transform, value, error, message):
    with pytest.raises(error, match=message):
        transform(value)

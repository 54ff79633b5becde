"""Bad shapes and arguments raise the documented class, with a message that names the cause."""

import pytest

import faltung as ft
import faltung.nn.functional as F
from faltung import nn

SERIES, IMAGES = ft.zeros(2, 4, 9), ft.zeros(2, 4, 6, 7)
TAPS, FILTERS = ft.zeros(6, 4, 3), ft.zeros(6, 4, 3, 3)
SCORES, CLASSES = ft.zeros(2, 3), ft.tensor([0, 2])
HUGE = 2**31 - 1

CASES = {
    ValueError: [
        ("conv2d.*dimensions", lambda: F.conv2d(SCORES, FILTERS)),
        ("conv1d.*dimensions", lambda: F.conv1d(SERIES, FILTERS)),
        ("3 channels", lambda: F.conv2d(IMAGES[:, :3], FILTERS)),
        ("groups", lambda: F.conv1d(SERIES, TAPS[:, :1], groups=4)),
        ("groups", lambda: F.conv1d(SERIES, TAPS, groups=0)),
        ("stride", lambda: F.conv1d(SERIES, TAPS, stride=0)),
        ("stride", lambda: F.conv1d(SERIES, TAPS, stride=-1)),
        ("stride", lambda: F.conv1d(SERIES, TAPS, stride=2**70)),
        ("stride", lambda: F.conv2d(IMAGES, FILTERS, stride=(1, 1, 1))),
        ("dilation", lambda: F.conv2d(IMAGES, FILTERS, dilation=(1, 0))),
        ("padding", lambda: F.conv1d(SERIES, TAPS, padding=-1)),
        ("padding", lambda: F.conv1d(SERIES, TAPS, padding="full")),
        ("padding", lambda: F.conv1d(SERIES, TAPS, padding=[(1, 2, 3)])),
        ("causal", lambda: F.conv2d(IMAGES, FILTERS, padding="causal")),
        ("bias", lambda: F.conv1d(SERIES, TAPS, ft.zeros(5))),
        ("bias", lambda: F.conv1d(SERIES, TAPS, ft.zeros(1))),
        ("kernel", lambda: F.conv1d(SERIES, TAPS[..., :0])),
        ("output_padding", lambda: F.conv_transpose1d(SERIES, TAPS[:4], output_padding=1)),
        ("padding", lambda: F.conv_transpose1d(SERIES, TAPS[:4], padding=6)),
        ("linear", lambda: F.linear(SCORES, ft.zeros(5, 4))),
        ("linear.*bias", lambda: F.linear(SCORES, ft.zeros(5, 3), ft.zeros(4))),
        ("half the kernel", lambda: F.max_pool2d(IMAGES, 2, padding=2)),
        ("kernel", lambda: F.avg_pool1d(SERIES, 0)),
        ("divisor", lambda: F.avg_pool2d(IMAGES, 2, divisor_override=0)),
        ("adaptive_avg_pool", lambda: F.adaptive_avg_pool2d(IMAGES, -1)),
        ("4 dimensions", lambda: nn.BatchNorm2d(4)(SERIES)),
        ("batch_norm", lambda: nn.BatchNorm2d(3)(IMAGES)),
        ("running", lambda: F.batch_norm(IMAGES, None, None)),
        ("multiple of 3", lambda: F.group_norm(IMAGES, 3)),
        ("weight must have shape", lambda: nn.GroupNorm(2, 2)(IMAGES)),
        ("more than one value", lambda: nn.InstanceNorm1d(4)(SERIES[..., :1])),
        ("ends in", lambda: nn.LayerNorm(4)(SERIES)),
        ("probability", lambda: nn.Dropout(1.5)),
        ("probability", lambda: F.dropout(SERIES, float("nan"))),
        ("even", lambda: F.glu(SERIES)),
        ("one slope", lambda: nn.PReLU(3)(SERIES)),
        ("approximate", lambda: F.gelu(SERIES, approximate="fast")),
        ("cross_entropy", lambda: F.cross_entropy(SCORES, CLASSES[:1])),
        ("cross_entropy", lambda: F.cross_entropy(SCORES, CLASSES[:, None])),
        ("weight", lambda: F.cross_entropy(SCORES, CLASSES, ft.ones(2))),
        ("smoothing", lambda: F.cross_entropy(SCORES, CLASSES, label_smoothing=2)),
        ("reduction", lambda: F.cross_entropy(SCORES, CLASSES, reduction="avg")),
        ("reduction", lambda: F.mse_loss(SCORES, SCORES, reduction="avg")),
        ("with_logits", lambda: F.binary_cross_entropy(SCORES - 1, SCORES)),
        (
            "must have the input's shape",
            lambda: F.binary_cross_entropy_with_logits(SCORES, SCORES[0]),
        ),
        ("at most 8", lambda: F.pad(SERIES, (9, 0), "reflect")),
        ("at most 9", lambda: F.pad(SERIES, (0, 10), "circular")),
        ("pair", lambda: F.pad(SERIES, (1, 1, 1))),
        ("mode", lambda: F.pad(SERIES, (1, 1), "mirror")),
        ("either", lambda: F.interpolate(SERIES, 3, 2)),
        ("positive", lambda: F.interpolate(SERIES, scale_factor=0.01)),
        ("4 dimensions", lambda: F.interpolate(SERIES, 3, mode="bilinear")),
        ("align_corners", lambda: F.interpolate(SERIES, 3, align_corners=True)),
        ("multiple", lambda: F.pixel_shuffle(IMAGES, 3)),
        ("multiples of groups", lambda: nn.Conv2d(4, 6, 3, groups=4)),
        ("kernel_size", lambda: nn.Conv2d(4, 6, 0)),
        ("padding", lambda: nn.Conv1d(4, 6, 3, padding=(1, 2))),
        ("padding", lambda: nn.Conv2d(4, 6, 3, padding="causal")),
        ("padding_mode", lambda: nn.ConvTranspose2d(4, 6, 3, padding_mode="reflect")),
        ("in_features", lambda: nn.Linear(-1, 2)),
    ],
    TypeError: [
        ("float64", lambda: F.conv1d(SERIES.double(), TAPS)),
        ("uint8", lambda: F.conv2d(IMAGES.to(ft.uint8), FILTERS)),
        ("int64", lambda: F.conv1d(SERIES.long(), TAPS.long())),
        ("float64", lambda: nn.Linear(3, 2)(SCORES.double())),
        ("float64", lambda: nn.BatchNorm2d(4)(IMAGES.double())),
        ("ndarray", lambda: nn.Conv1d(4, 6, 3)(SERIES.numpy())),
        ("ndarray", lambda: nn.BatchNorm1d(4)(SERIES.numpy())),
        ("stride", lambda: F.conv1d(SERIES, TAPS, stride=1.5)),
        ("int64", lambda: F.cross_entropy(SCORES, CLASSES.float())),
        ("group_norm.*int64", lambda: F.group_norm(SERIES.long(), 2)),
        ("embedding.*int64", lambda: F.embedding(SCORES, SCORES)),
        ("int64", lambda: F.one_hot(SCORES)),
        ("out_channels", lambda: nn.Conv2d(4, 6.0, 3)),
        ("tensor", lambda: nn.Parameter([1.0])),
        ("Module", lambda: nn.Sequential([nn.ReLU()])),
    ],
    IndexError: [
        ("3", lambda: F.cross_entropy(SCORES, CLASSES + 1)),
        ("-1", lambda: F.nll_loss(SCORES, CLASSES - 1)),
        ("2", lambda: F.one_hot(CLASSES, 2)),
        ("2", lambda: F.softmax(SCORES, 2)),
        ("padding_idx", lambda: nn.Embedding(3, 2, padding_idx=3)),
    ],
    NotImplementedError: [
        ("sparse", lambda: nn.Embedding(3, 2, sparse=True)),
        ("max_norm", lambda: nn.Embedding(3, 2, max_norm=1)),
        ("forward", lambda: nn.Module()(SCORES)),
    ],
    (MemoryError, ValueError): [
        (".", lambda: F.conv2d(IMAGES, FILTERS, padding=HUGE)),
        (".", lambda: F.conv2d(IMAGES, FILTERS, padding=2**21)),
        (".", lambda: F.conv_transpose2d(IMAGES, FILTERS[:4], stride=HUGE)),
        (".", lambda: F.adaptive_avg_pool2d(IMAGES, HUGE)),
        (".", lambda: F.pad(IMAGES, (HUGE,) * 4)),
        (".", lambda: nn.Linear(HUGE, HUGE)),
    ],
}


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        pytest.param(error, message, call, id=f"line {call.__code__.co_firstlineno}")
        for error, cases in CASES.items()
        for message, call in cases
    ],
)
def test_bad_input(error, message, call):
    with pytest.raises(error, match=message):
        call()

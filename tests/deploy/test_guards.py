"""Where a recording holds only for some sizes, a refusal of the others says why and where."""

import inspect
import re

import pytest

import faltung as ft
from support.recorded import RefusedError, assert_right, frozen_file, onnx_file, values


def guarded(x):
    if x.shape[0] > 4:  # batch
        x = -x
    x = sum(x[:, channel] for channel in range(x.shape[1]))  # channels
    x = x * {5: 2}.get(x.shape[1], 3)  # height
    return ft.stack(x.split(4, 2)[:1])  # width


def lines_named(error):
    """The comments of the lines of `guarded` that a message points to."""
    lines, first = inspect.getsourcelines(guarded)
    comments = {first + place: line.partition("# ")[2].strip() for place, line in enumerate(lines)}
    places = re.findall(r"(\w+\.py):(\d+)", str(error))
    assert {file for file, _ in places} == {"test_guards.py"}
    return [comments.get(int(line)) for _, line in places]


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ((5, 3, 5, 8), "batch"),
        ((2, 4, 5, 8), "channels"),
        ((2, 3, 6, 8), "height"),
        ((2, 3, 5, 13), "width"),
    ],
)
def test_a_refusal_gives_one_reason_and_the_line_of_forward(shape, cause):
    run = frozen_file(guarded, values(2, 3, 5, 8))
    assert_right(run, guarded, values(4, 3, 5, 7))
    with pytest.raises(RefusedError, match=re.escape(str(shape))) as refusal:
        run(values(*shape))
    assert lines_named(refusal.value) == [cause]
    assert ", or " not in str(refusal.value)


def test_a_refusal_names_a_method_as_its_caller_does():
    with pytest.raises(RefusedError, match=": split gives a number of pieces"):
        frozen_file(lambda x: x.split(4), values(8))(values(9))


@pytest.mark.parametrize(("axis", "cause"), [(0, "batch"), (1, "channels"), (2, "height")])
def test_onnx_gives_the_line_too_when_it_exports_or_when_it_runs(axis, cause):
    shape = [2, 3, 5, 8]
    example, shape[axis] = values(*shape), 7
    with pytest.raises(RefusedError) as refusal:
        onnx_file(guarded, example, axes=[axis])(values(*shape))
    assert set(lines_named(refusal.value)) == {cause}


def doubling(part):
    def forward(x):
        y = x + 1
        part(y).mul_(2)
        return y

    return forward


@pytest.mark.parametrize(
    "part",
    [
        lambda y: y[:, :2].contiguous(),
        lambda y: y[:, :2].reshape(-1),
        lambda y: y.transpose(0, 1).flatten(),
        lambda y: y[..., :4].contiguous(),
    ],
)
def test_a_write_to_memory_that_only_some_sizes_share_is_a_branch(part):
    model = doubling(part)
    run = frozen_file(model, values(1, 3, 4))
    assert_right(run, model, values(1, 3, 4))
    with pytest.raises(RefusedError, match="shares for some sizes"):
        run(values(2, 3, 5))


@pytest.mark.parametrize(
    "model",
    [
        doubling(lambda y: y.reshape(-1)),
        doubling(lambda y: y.contiguous()[:, 0]),
        doubling(lambda y: y[:, :2].flatten(1)),
        doubling(lambda y: y.transpose(1, 2).reshape(y.shape[0], -1, y.shape[1])),
        lambda x: (x + 1)[:, :2].contiguous().mul_(2),
    ],
)
def test_a_write_that_does_the_same_for_all_sizes_fixes_none(model):
    assert_right(frozen_file(model, values(1, 3, 4)), model, values(2, 3, 5))


def test_a_write_to_one_of_several_repeats_is_refused_by_name():
    with pytest.raises(NotImplementedError, match="through the result of expand"):
        ft.freeze(doubling(lambda y: y.expand(3, -1, -1)[0]), values(2, 4))

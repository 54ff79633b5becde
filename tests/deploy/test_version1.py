"""Frozen files that the first release wrote give what its models gave. See `version1/make.py`."""

import json
import pickle
from pathlib import Path

import pytest
from safetensors import safe_open

import faltung as ft
from support import assert_close

FOLDER = Path(__file__).with_name("version1")
NAMES = sorted(path.name.partition(".")[0] for path in FOLDER.glob("*.results.safetensors"))
# A bfloat16 has 8 bits. Folding a batch norm moves a rounding, so a result may be two steps off.
TOLERANCE = {ft.bfloat16: 2**-6}

# The format as it was released. These lists never change.
OPS = """
    input constant number full pointwise cast reduce cumsum argsort softmax reshape permute expand
    slice overwrite select unfold cat pad resize gather index_select scatter matmul linear conv
    conv_transpose max_pool avg_pool adaptive_max_pool adaptive_avg_pool batch_norm group_norm
    layer_norm
"""
# No file has the kernels of gradients or of random pooling, or the `tanh_gate` of fusion.
POINTWISE = """
    add add_scaled sub mul addcmul floor_divide trunc_divide remainder fmod pow neg abs sign square
    floor ceil round trunc maximum minimum clamp_min clamp_max clamp where eq ne lt le gt ge isnan
    isinf isfinite logical_not logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor
    bitwise_not position div addcdiv lerp reciprocal sqrt rsqrt exp expm1 log log1p log2 log10 sin
    cos tan asin acos atan atan2 sinh cosh erf relu hardtanh leaky_relu sigmoid gate huber
    log_sigmoid tanh elu silu gelu softplus hardsigmoid hardswish
"""
# The forms that each setting takes, as `forms` names them.
SETTINGS = {
    "pointwise.name": POINTWISE,
    "reduce.name": "sum prod amax amin mean var norm argmax argmin",
    "number.value|full.value|pad.value": "True int float inf -inf nan formula",
    "pad.mode": "constant reflect replicate circular",
    "resize.mode": "nearest nearest-exact linear cubic",
    "resize.sizes": "None int formula",
    "resize.scales": "None float",
    "conv.padding": "int same causal",
    "avg_pool.divisor": "inside padded fixed",
    "group_norm.groups": "None int",
    "reduce.keep|argsort.descending|softmax.log|scatter.accumulate": "False True",
    "resize.recompute|resize.align_corners|conv.direct|conv_transpose.direct": "False True",
    "max_pool.indices|adaptive_max_pool.indices": "False True",
    "max_pool.ceil_mode|avg_pool.ceil_mode": "False True",
    "full.sizes|reshape.sizes|expand.sizes|pad.sides|select.index": "int formula",
    "slice.start|slice.stop|overwrite.start|overwrite.stop": "int formula",
    "max_pool.kernel|max_pool.stride|avg_pool.kernel|avg_pool.stride": "int formula",
    "adaptive_max_pool.sizes|adaptive_avg_pool.sizes": "int formula",
    "input.dtype": "bool uint8 int64 bfloat16 float32 float64",
}


def opened(name, device="cpu"):
    """The model, and a list of its inputs and outputs."""
    model = ft.load(FOLDER / f"{name}.safetensors", device)
    return model, ft.load(FOLDER / f"{name}.results.safetensors", device)


def assert_same(got, expected, tolerance=None):
    assert type(got) is type(expected)
    if isinstance(expected, ft.Tensor):
        assert got.dtype == expected.dtype
        assert_close(got, expected, tolerance or TOLERANCE.get(got.dtype))
    elif isinstance(expected, dict):
        assert list(got) == list(expected)
        assert_same([*got.values()], [*expected.values()], tolerance)
    elif expected is not None:
        for pair in zip(got, expected, strict=True):
            assert_same(*pair, tolerance)


def assert_agrees(name, model, cases):
    assert len(cases) == 2
    # These two also have float32 outputs that were bfloat16 on the way.
    tolerance = TOLERANCE[ft.bfloat16] if name in ("autocast", "bfloat16") else None
    for case in cases:
        assert_same(model(*case["inputs"]), case["outputs"], tolerance)


@pytest.mark.parametrize("name", NAMES)
def test_a_file_gives_what_its_model_gave(name, device):
    assert_agrees(name, *opened(name, device))


@pytest.mark.parametrize("name", NAMES)
def test_a_file_can_be_saved_again(name, tmp_path):
    model, cases = opened(name)
    model.save(tmp_path / "again")
    for copy in ft.load(tmp_path / "again"), pickle.loads(pickle.dumps(model)):
        assert_agrees(name, copy, cases)


@pytest.mark.parametrize(
    ("shape", "batch", "reason"),
    [
        ((2, 2, 21), 2, "forward branches on a size"),
        ((2, 2, 3), 2, "forward branches on a size"),
        ((2, 2, 8), 2, "forward divides a size"),
        ((3, 2, 7), 3, "forward branches on a size"),
        ((2, 3, 7), 2, "dimension 1 of input 0 must have size 2"),
        ((2, 2, 7), 1, "the size that it has in input 0"),
    ],
)
def test_guards_still_refuse(shape, batch, reason):
    with pytest.raises(ValueError, match=reason):
        opened("guards")[0](ft.ones(shape), ft.ones(batch, 1))


@pytest.mark.parametrize("chunk", [1, 5, 64])
def test_a_file_streams(chunk):
    model, cases = opened("streams")
    # Only the crate streams a file, so this goes through its binding.
    stream = model._native.stream(2)
    for case in cases:
        parts = [stream.push(part)[0] for part in case["inputs"][0].split(chunk, 2)]
        assert_close(ft.cat([*parts, *stream.flush()], 2), case["outputs"])


def graphs():
    for path in [
        *FOLDER.parent.glob("*_v1.safetensors"),
        *(FOLDER / f"{n}.safetensors" for n in NAMES),
    ]:
        with safe_open(path, "np") as file:
            assert file.metadata()["faltung.frozen"] == "1"
            yield json.loads(file.metadata()["faltung.graph"])


def forms(setting):
    if isinstance(setting, list):
        return set().union(*map(forms, setting))
    if isinstance(setting, dict):
        return {"fixed" if "fixed" in setting else "formula"}
    return {type(setting).__name__ if type(setting) in (int, float) else str(setting)}


def keys(item):
    if isinstance(item, dict):
        return set(item) | keys(list(item.values()))
    return set().union(*map(keys, item)) if isinstance(item, list) else set()


def test_the_files_hold_every_op_and_every_form_of_its_settings():
    nodes = [node for graph in graphs() for node in graph["nodes"]]
    assert {node["op"] for node in nodes} == set(OPS.split())
    missing = {}
    for names, expected in SETTINGS.items():
        for name in names.split("|"):
            op, setting = name.split(".")
            found = forms([node[setting] for node in nodes if node["op"] == op])
            missing |= {name: rest} if (rest := set(expected.split()) - found) else {}
    assert not missing
    assert keys(nodes) >= {"dim", "add", "sub", "mul", "div", "mod"}
    assert keys([graph["guards"] for graph in graphs()]) >= {"eq", "lt"}
    assert keys([graph["nesting"] for graph in graphs()]) == {"tuple", "list", "dict"}

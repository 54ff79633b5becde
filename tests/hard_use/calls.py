"""The public API as calls in source text, so that a failing one can be pasted and run.

Each function, method and class gets arguments that work, found by trying a few for each parameter.
Tests then replace some of them with awkward ones.
"""

import contextlib
import inspect
import itertools
import operator
import re
from dataclasses import dataclass

import numpy as np
from PIL import Image

import faltung as ft
import faltung.nn.functional as F
from faltung import nn
from faltung.data import transforms


def floats(*shape):
    """Values from 0 to 1 with a history, so that they can be changed in place and go backward."""
    return ft.rand(shape, requires_grad=True).clone()


def indices(*shape):
    return ft.zeros(shape, dtype=ft.int64)


def network():
    model = nn.Sequential(nn.Conv1d(4, 4, 3, padding="causal"), nn.BatchNorm1d(4), nn.ReLU())
    model(floats(4, 4, 4)).sum().backward()
    return model


def parameters():
    weight = nn.Parameter(ft.ones(4))
    weight.grad = ft.ones(4)
    return [weight]


def use(result):
    """Does with a result what a program would: faults may lie in wait until then."""
    if isinstance(result, ft.Tensor):
        if result.requires_grad and result.numel() < 10_000:
            result.sum().backward()
    elif isinstance(result, ft.optim.Optimizer):
        result.step(), result.step(), result.load_state_dict(result.state_dict())
    elif isinstance(result, ft.optim.lr_scheduler.ReduceLROnPlateau):
        result.step(1), result.step(2), result.step(3)
    elif isinstance(result, ft.optim.lr_scheduler.LRScheduler):
        result.step(), result.step(), result.step()
    elif isinstance(result, ft.data.Sampler | ft.data.DataLoader):
        len(result), list(itertools.islice(result, 3))
    elif isinstance(result, ft.data.IterableDataset):
        list(itertools.islice(result, 3))
    elif isinstance(result, ft.data.Dataset):
        _ = len(result) and result[0]
    elif isinstance(result, contextlib.AbstractContextManager):
        with result:
            pass
    elif isinstance(result, tuple | list) and result:
        use(result[0])


NAMESPACE = {
    "ft": ft,
    "nn": nn,
    "F": F,
    "np": np,
    "transforms": transforms,
    "nan": ft.nan,
    "inf": ft.inf,
    "floats": floats,
    "indices": indices,
    "network": network,
    "parameters": parameters,
    "picture": lambda mode="RGB", size=(6, 5): Image.new(mode, size),
    "samples": lambda: ft.data.TensorDataset(ft.ones(4, 4, 4), ft.ones(4, 4, 4)),
    "sgd": lambda: ft.optim.SGD(parameters(), momentum=0.5),
}


def run(code):
    ft.manual_seed(0)
    use(eval(code, NAMESPACE))


_SHAPES = ["4, 4, 4, 4", "4, 4, 4", "4, 4", "4"]
_TENSORS = [
    *(f"floats({shape})" for shape in _SHAPES),
    *(f"indices({shape})" for shape in _SHAPES[2:]),
    "ft.rand(4, 4)",
    "floats()",
]
_INTEGERS = ["2", "1", "4", "0"]
# What to try for a parameter that must be given: by its name, or else by a word of its annotation.
_BY_NAME = {
    "params|parameters": ["parameters()"],
    "optimizer": ["sgd()"],
    "model|module": ["network()"],
    "dataset|data_source": ["samples()"],
    "datasets": ["[samples(), samples()]"],
    "img|image": ["ft.rand(3, 5, 6)"],
    "pic": ["picture()", "ft.rand(3, 5, 6)"],
    "array|data": ["np.ones((2, 3))", "floats(4)"],
    "mask|condition": ["indices(4) == 0"],
    "index|indices": ["indices(4)", "indices(4, 4, 4, 4)", "0", "[0, 1]", "[indices(4)]"],
    "tensors|batch": ["[floats(4, 4), floats(4, 4)]", "floats(4)", "floats()"],
    "transforms": ["[transforms.Grayscale()]"],
    "hook|lambd|lr_lambda|func": ["lambda x: x * 2"],
    "in_channels|out_channels|num_features|num_channels|in_features|input_frame_size": ["4"],
    "n_input_plane|iw|ih|input_size": ["4"],
    "dim|dimension|dim0|axes": ["1", "0"],
    "device_type": ["'cpu'"],
    "key": ["1"],
    "order": ["(1, 0)"],
    "sizes|size|normalized_shape|unflattened_size": ["(4, 4)", "2", "(2, 2)"],
    "stride|pad|translate|lengths|milestones|weights": ["(2, 2)"],
    "q|hue_factor": ["0.5"],
    "mode": ["False"],
    "dtype|d|type|dst_type": ["ft.float32", "ft.int64"],
    "sampler": ["range(5)"],
    "input_shape": ["(4, 4, 4)"],
    "nonlinearity": ["'leaky_relu'"],
    "name": ["'direct'"],
}
_BY_NAME = {name: values for names, values in _BY_NAME.items() for name in names.split("|")}
_BY_ANNOTATION = {"Tensor|Operand|_T|Any": _TENSORS, "float": ["0.5", "2.0"], "bool": ["True"]}

_PAIR = "[floats(4, 4), floats(4, 1)]"
_VOLUME = "floats(4, 4, 4, 4, 4)"
_SPECTRUM = {"input": "ft.view_as_complex(floats(4, 2))"}
_STFT = {"input": "floats(2, 16)", "n_fft": "8", "return_complex": "False"}
_UP = {"max_pool": "True", "pool_size": "2", "prob": "True", "rnorm": "True", "norm_size": "2"}
# Arguments that trying would not find, or that lead into more code. `()` is a layer's input.
_GIVEN = {
    "F.batch_norm": {"weight": "floats(4)", "bias": "floats(4)", "training": "True"}
    | dict.fromkeys(["running_mean", "running_var"], "ft.ones(4)"),
    "F.convolve_up": {"input": "floats(4, 4, 4, 4)", "weight": "floats(2, 4)", **_UP}
    | {"num_colors": "4", "num_filters": "2", "size": "1"},
    "F.conv3d|F.conv_transpose3d": {"input": _VOLUME, "weight": "floats(4, 4, 2, 2, 2)"},
    "nn.BatchNorm3d|nn.Conv3d|nn.ConvTranspose3d": {"input": _VOLUME},
    "F.max_unpool3d|nn.MaxUnpool3d": {"input": _VOLUME, "indices": "indices(4, 4, 4, 4, 4)"},
    "F.fold|nn.Fold": {"input": "floats(4, 4)", "output_size": "3", "kernel_size": "2"},
    "F.interpolate|nn.UpsamplingBilinear2d": {"scale_factor": "2"},
    "nn.Upsample|nn.UpsamplingNearest2d": {"size": "6"},
    "F.local_conv2d": {"input": "floats(4, 4, 4, 4)", "weight": "floats(3, 3, 2, 4, 2, 2)"},
    "ft.angle|ft.imag|ft.view_as_real": _SPECTRUM,
    "ft.arange": {"start": "1", "end": "5"},
    "ft.autograd.grad": {"outputs": "(x := floats(4)).sum()", "inputs": "x"},
    "ft.autograd.gradcheck|ft.autograd.gradgradcheck": {"inputs": "floats(2).double()"},
    "ft.clamp|ft.clamp_|ft.clip|Tensor.clamp|Tensor.clamp_|Tensor.clip|Tensor.clip_": {"min": "0"},
    "ft.device": {"type": "'cuda'", "index": "0"},
    "ft.Size": {"iterable": "(1, 2)"},
    "ft.einsum": {"equation": "'ii->i'"},
    "ft.fit": {"loader": "ft.data.DataLoader(samples(), 2)", "loss": "F.mse_loss"},
    "ft.freeze|ft.stream": {"example": "ft.ones(1, 4, 9)", "()": "ft.ones(1, 4, 5)"},
    "ft.from_dlpack": {"source": "ft.ones(2)"},
    "ft.frombuffer": {"buffer": "bytearray(16)", "dtype": "ft.float32"},
    "ft.linspace|ft.logspace": {"start": "0", "end": "1"},
    "ft.normal|ft.randint": {"size": "(2, 3)"},
    "ft.randint|ft.randint_like": {"low": "0", "high": "5"},
    "ft.scatter|Tensor.scatter|Tensor.scatter_": {"src": "floats(4, 4, 4, 4)"},
    "ft.set_rng_state": {"new_state": "ft.get_rng_state()"},
    "ft.stft|Tensor.stft": _STFT,
    "ft.istft": {"input": "ft.view_as_complex(floats(5, 4, 2))", "n_fft": "8"},
    "ft.view_as_complex": {"input": "floats(4, 2)"},
    "ft.where": {"input": "floats(4)", "other": "0.5"},
    "Tensor.view|Tensor.reshape|ft.reshape": {"sizes": "(4, -1)"},
    "Tensor.__index__": {"input": "indices()"},
    "Module.apply": {"fn": "repr"},
    "Module.get_buffer": {"target": "'1.running_var'"},
    "Module.get_parameter": {"target": "'0.weight'"},
    "Module.load_state_dict": {"state_dict": "network().state_dict()"},
    "Module.register_parameter": {"param": "parameters()[0]"},
    "Module.serial_mode": {"names": "['output']"},
    "Module.set_submodule": {"target": "'2'"},
    "Module.outside": {"insize": "(4, 4, 4)"},
    "nn.ConvolveUp": {"num_colors": "4", "size": "1", **_UP},
    "nn.VRClassReward": {"input": _PAIR},
    "nn.BinaryClassReward": {"input": "[floats(4), floats(4, 1)]"},
    "nn.CAddTable|nn.JoinTable|nn.ParallelTable": {"input": _PAIR},
    "nn.ParallelTable": {"args": "nn.ReLU(), nn.Tanh()"},
    "nn.Sequential|nn.ConcatTable": {"args": "nn.ReLU()"},
    "nn.ReinforceGamma": {"scale": "1.0", "input": "ft.ones(4, 4)"},
    "nn.ReinforceNormal": {"stdev": "1.0", "input": "ft.ones(4, 4)"},
    "F.affine_grid": {"theta": "floats(4, 2, 3)", "size": "(4, 4, 4, 4)"},
    "F.grid_sample": {"grid": "floats(4, 4, 4, 2)"},
    "nn.RNNBase": {"mode": "'GRU'"},
    "nn.RNNBase|nn.RNN|nn.GRU|nn.LSTM": {"input": "floats(4, 4, 4)"},
    "nn.RNN": {"nonlinearity": "'relu'"},
    "nn.TransformerEncoder": {"encoder_layer": "nn.TransformerEncoderLayer(4, 2, 4)"},
    "nn.MultiheadAttention": dict.fromkeys(["query", "key", "value"], "floats(4, 4, 4)"),
    "nn.TransformerEncoderLayer": {"dim_feedforward": "4"},
    "nn.utils.fuse_conv_bn_eval|nn.utils.fuse_linear_bn_eval": {"bn": "nn.BatchNorm1d(4).eval()"},
    "nn.utils.fuse_conv_bn_weights|nn.utils.fuse_linear_bn_weights": dict.fromkeys(
        ["bn_rm", "bn_rv", "bn_w", "bn_b"], "floats(4)"
    ),
    "nn.utils.fuse_conv_bn_eval": {"conv": "nn.Conv1d(4, 4, 3).eval()"},
    "nn.utils.fuse_linear_bn_eval": {"linear": "nn.Linear(4, 4).eval()"},
    "nn.utils.remove_spectral_norm": {"module": "nn.utils.spectral_norm(nn.Conv1d(4, 4, 3))"},
    "nn.utils.weight_norm|nn.utils.spectral_norm": {"module": "nn.Conv1d(4, 4, 3)"},
    "nn.utils.remove_weight_norm": {"module": "nn.utils.weight_norm(nn.Conv1d(4, 4, 3))"},
    "ft.optim.lr_scheduler.OneCycleLR": {"total_steps": "9"},
    "ft.optim.lr_scheduler.SequentialLR": {
        "optimizer": "(x := sgd())",
        "schedulers": "[ft.optim.lr_scheduler.StepLR(x, n) for n in (1, 2)]",
        "milestones": "[2]",
    },
    "transforms.RandomErasing": {"p": "1"},
    "transforms.Normalize": {"mean": "0.5", "std": "0.5"},
    "transforms.functional.normalize": {"mean": "0.5", "std": "0.5"},
    "transforms.GaussianBlur|transforms.functional.gaussian_blur": {"kernel_size": "3"},
}
_LEFT_OUT = {
    # They take files, which test_files.py tries.
    *("ft.load", "ft.save", "ft.data.ImageFolder", "ft.data.open_image", "ft.data.read_idx"),
    # It needs PyTorch.
    "ft.from_torch",
    # Bases, which do nothing themselves.
    *("nn.Module", "ft.optim.Optimizer", "ft.optim.lr_scheduler.LRScheduler", "ft.dtype"),
    *("ft.data.Dataset", "ft.data.IterableDataset", "ft.data.Sampler", "Module.forward"),
    "Module.accept",
    # They refuse everything, or need a GPU.
    *(
        "Tensor.half",
        "Tensor.short",
        "Tensor.cuda",
        "Module.half",
        "Module.cuda",
    ),
}
# What the `**options` of a factory are.
_OPTIONS = {"dtype": "DType", "device": "Device", "requires_grad": "bool"}


@dataclass(frozen=True)
class Slot:
    """A parameter. Stage 1 calls what stage 0 made."""

    stage: int
    name: str
    annotation: str
    is_positional: bool
    is_receiver: bool = False


@dataclass(frozen=True)
class Call:
    name: str
    slots: tuple[Slot, ...]
    stages: int

    def code(self, arguments):
        """`arguments` has source text by slot."""
        code = re.sub(r"^Module\b", "network()", self.name)
        given = [(slot, arguments[slot]) for slot in self.slots if slot in arguments]
        if given and given[0][0].is_receiver:
            code = f"({given.pop(0)[1]}){self.name.removeprefix('Tensor')}"
        for stage in range(self.stages):
            parts = [
                v if s.is_positional else f"{s.name}={v}" for s, v in given if s.stage == stage
            ]
            code += f"({', '.join(parts)})"
        return code

    def working_arguments(self):
        """None if nothing that was tried works."""
        given = {}
        for names, arguments in _GIVEN.items():
            given |= arguments if self.name in names.split("|") else {}
        needed = [s for s in self.slots if s.is_positional or s.name in given]
        options = [[given[s.name]] if s.name in given else _candidates(s) for s in needed]
        for values in itertools.islice(itertools.product(*options), 2000):
            with contextlib.suppress(Exception):
                run(self.code(arguments := dict(zip(needed, values, strict=True))))
                return arguments
        return None


def _candidates(slot):
    if slot.name in _BY_NAME and not slot.is_receiver:
        return _BY_NAME[slot.name] + _TENSORS * ("Tensor" in slot.annotation)
    for words, values in _BY_ANNOTATION.items():
        if any(word in slot.annotation for word in words.split("|")):
            return values
    return _INTEGERS


def _slots(function, stage, skip=0):
    try:
        parameters = list(inspect.signature(function).parameters.values())[skip:]
    except ValueError:  # a native method without arguments
        return
    for p in parameters:
        annotation = str(p.annotation).replace("faltung._core.tensor.", "")
        if p.kind is p.VAR_KEYWORD:
            hidden = _OPTIONS if "Options" in annotation else {}
            yield from (Slot(stage, name, kind, False) for name, kind in hidden.items())
        elif not annotation.endswith("_empty'>") or p.kind is not p.VAR_POSITIONAL:
            is_needed = p.default is p.empty and p.kind is not p.KEYWORD_ONLY
            yield Slot(stage, p.name, annotation, is_needed or p.kind is p.POSITIONAL_ONLY)


def _call(name, member):
    slots, stages = [*_slots(member, 0, skip=name.startswith(("Tensor.", "Module.")))], 1
    if name.startswith("Tensor."):
        slots.insert(0, Slot(0, "input", "Tensor", True, is_receiver=True))
    if isinstance(member, type) and issubclass(member, nn.Module):
        slots = [*_slots(member.__init__, 0, skip=1)]
        if member.forward is not nn.Module.forward:
            slots, stages = [*slots, *_slots(member.forward, 1, skip=1)], 2
    given = [g for names, g in _GIVEN.items() if name in names.split("|")]
    for extra in sorted({key for keys in given for key in keys} - {s.name for s in slots}):
        is_input = extra == "()"
        slots.append(Slot(int(is_input), extra, "Tensor" if is_input else "int", is_input))
        stages += is_input
    return Call(name, tuple(slots), stages)


def _is_operator(name):
    return name == "__repr__" or (hasattr(operator, name) and not hasattr(object, name))


def public_calls():
    owners = {
        "Tensor": ft.Tensor,
        "Module": nn.Module,
        **{
            path: eval(path, NAMESPACE)
            for path in (
                *("F", "ft", "ft.autograd", "ft.linalg", "nn", "nn.init", "nn.utils", "ft.optim"),
                *("ft.optim.lr_scheduler", "ft.data", "transforms", "transforms.functional"),
            )
        },
    }
    seen = set()
    for path, owner in owners.items():
        for name in getattr(owner, "__all__", None) or dir(owner):
            member = getattr(owner, name)
            is_new = callable(member) and (path == "Tensor", id(member)) not in seen
            is_public = not name.startswith("_") or (path == "Tensor" and _is_operator(name))
            if is_new and is_public and f"{path}.{name}" not in _LEFT_OUT:
                seen.add((path == "Tensor", id(member)))
                yield _call(f"{path}.{name}", member)

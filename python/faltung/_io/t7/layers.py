"""Torch7's layers as faltung's."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

from faltung import _native, nn
from faltung._core.memory import ViewLayout
from faltung._core.tensor import Tensor
from faltung._io.reading import BadFile
from faltung._io.t7.objects import Instance, Table
from faltung._ops.random import default_generator
from faltung.nn._layers.torch7_tables import Torch7Dropout, Torch7SoftMax

M = TypeVar("M", bound=nn.Module)

_REQUIRED: Any = object()
# dpnn's overrides of the training methods' arguments, by their names here.
_OVERRIDES = {
    "momFactor": "mom_factor",
    "momDamp": "mom_damp",
    "momNesterov": "mom_nesterov",
    "wdFactor": "wd_factor",
    "wdMinDim": "wd_min_dim",
    "cutoffNorm": "cutoff_norm",
    "moduleLocal": "module_local",
    "maxOutNorm": "max_out_norm",
    "maxInNorm": "max_in_norm",
}


class Converter:
    """Converts the objects of one file, each once."""

    def __init__(self) -> None:
        self._done: dict[Table | Instance, Any] = {}
        self._parameters: dict[tuple[int, ViewLayout], nn.Parameter] = {}

    def convert(self, value: Any) -> Any:
        if not isinstance(value, Table | Instance):
            return value
        if value not in self._done:
            if isinstance(value, Instance):
                self._done[value] = self._module(value)
            elif (items := value.as_list()) is not None:
                self._done[value] = []
                self._done[value].extend(map(self.convert, items))
            else:
                self._done[value] = {}
                self._done[value].update((k, self.convert(v)) for k, v in value.entries.items())
        return self._done[value]

    def parameter(self, values: Tensor) -> nn.Parameter:
        """Layers that view the same values get the same parameter."""
        key = values._storage_id, ViewLayout.of(values)
        return self._parameters.setdefault(key, nn.Parameter(values))

    def _module(self, instance: Instance) -> nn.Module:
        package, _, name = instance.name.partition(".")
        if package not in ("nn", "cudnn") or name not in _LAYERS:
            raise BadFile(f"it holds an object of the class {instance.name}, which faltung lacks")
        if not isinstance(instance.fields, Table):
            raise BadFile(f"it is corrupt: a {instance.name} has no fields")
        fields = _Fields(instance.fields.entries, self)
        # Constructors draw weights, which must not move the user's random stream.
        position = default_generator._core.state
        try:
            module = _LAYERS[name](fields)
        except (LookupError, TypeError, ValueError, OverflowError, NotImplementedError) as error:
            raise BadFile(f"one of its {instance.name} layers cannot be used: {error}") from error
        finally:
            default_generator._core.state = position
        module.training = fields.get("train", True) is not False
        for theirs, ours in _OVERRIDES.items():
            if isinstance(override := fields.get(theirs, None), int | float):
                setattr(module, ours, override)
        return module


class _Fields:
    """The fields of one layer."""

    def __init__(self, entries: dict[Any, Any], converter: Converter) -> None:
        self._entries, self._converter = entries, converter

    def get(self, name: str, default: Any = _REQUIRED) -> Any:
        value = self._entries.get(name, default)
        if value is _REQUIRED:
            raise ValueError(f"it has no field {name!r}")
        return value

    def all(self, *names: str) -> list[Any]:
        return [self.get(name) for name in names]

    def pair(self, prefix: str, default: Any = _REQUIRED) -> tuple[int, int]:
        """Height and width."""
        return self.get(f"{prefix}H", default), self.get(f"{prefix}W", default)

    def padding(self) -> tuple[int, int]:
        return self.pair("pad", self.get("padding", 0))

    def sides(self) -> tuple[int, ...]:
        return tuple(self.all("pad_l", "pad_r", "pad_t", "pad_b"))

    def tensor(self, name: str) -> Tensor | None:
        value = self.get(name, None)
        if value is not None and not isinstance(value, Tensor):
            raise TypeError(f"its {name} is not a tensor")
        return value if value is not None and value.numel() else None

    def required(self, name: str) -> Tensor:
        if (tensor := self.tensor(name)) is None:
            raise ValueError(f"it has no {name}")
        if tensor.numel() > tensor._storage_len:
            raise ValueError(f"its {name} has more elements than the file holds for it")
        return tensor

    def sizes(self) -> list[int]:
        return list(self.required("size").tolist())

    def children(self) -> list[Any]:
        modules = self.get("modules")
        items = modules.as_list() if isinstance(modules, Table) else None
        if items is None:
            raise TypeError("its modules are not a list")
        return list(map(self._converter.convert, items))

    def check_weight(self, *sizes: Any) -> None:
        """Makes sure that a layer of these sizes takes no more memory than the file's weight."""
        weight = self.required("weight")
        if not all(type(size) is int for size in sizes) or math.prod(sizes) != weight.numel():
            raise ValueError(f"its weight has shape {weight._shape}, but its sizes are {sizes}")

    def filled(self, layer: M) -> M:
        """The layer with the file's tensors in the place of its own."""
        for name, own in [*layer._present("_parameter_names"), *layer._present("_buffer_names")]:
            values = self.tensor(name)
            if values is not None and values.numel() != own.numel():
                raise ValueError(f"its {name} has shape {values._shape}, but needs {own._shape}")
            if values is not None:
                values = _native.detach(_native.reshape(values, own._shape))
            if isinstance(own, nn.Parameter):
                setattr(layer, name, None if values is None else self._converter.parameter(values))
            elif values is not None:
                setattr(layer, name, values)
        return layer


def _linear(f: _Fields) -> nn.Module:
    outputs, inputs = f.required("weight")._shape
    return f.filled(nn.Linear(inputs, outputs))


def _temporal(f: _Fields) -> nn.Module:
    sizes = f.all("inputFrameSize", "outputFrameSize", "kW")
    f.check_weight(*sizes)
    return f.filled(nn.TemporalConvolution(*sizes, f.get("dW")))  # type: ignore[call-arg]


def _planes(f: _Fields, copies: int = 1) -> list[Any]:
    """The numbers of input and output planes, once they are known to match the weight."""
    planes = f.all("nInputPlane", "nOutputPlane")
    f.check_weight(*planes, *f.pair("k"), copies)
    return planes


def _spatial(f: _Fields) -> nn.Module:
    if (groups := f.get("groups", 1)) != 1:  # cudnn's
        inputs, outputs = f.all("nInputPlane", "nOutputPlane")
        f.check_weight(inputs // max(groups, 1), outputs, *f.pair("k"))
        return f.filled(
            nn.Conv2d(inputs, outputs, f.pair("k"), f.pair("d"), f.padding(), 1, groups)
        )
    sizes = [*_planes(f), *f.all("kW", "kH", "dW", "dH"), *f.padding()[::-1]]
    return f.filled(nn.SpatialConvolution(*sizes))


def _spatial_fast(f: _Fields) -> nn.Module:
    layer = nn.SpatialConvolutionFast(*_planes(f), *f.all("kW", "kH", "dW", "dH"))
    layer.pad_h, layer.pad_w = f.padding()
    return f.filled(layer)


def _spatial_local(f: _Fields) -> nn.Module:
    axes = zip(f.pair("i"), f.padding(), f.pair("k"), f.pair("d"), strict=True)
    positions = math.prod((size + 2 * pad - k) // max(step, 1) + 1 for size, pad, k, step in axes)
    sizes = [*f.all("iW", "iH", "kW", "kH", "dW", "dH"), *f.padding()[::-1]]
    return f.filled(nn.SpatialConvolutionLocal(*_planes(f, positions), *sizes))


def _dilated(f: _Fields) -> nn.Module:
    sizes: list[Any] = [*_planes(f), f.pair("k"), f.pair("d"), f.padding(), f.pair("dilation")]
    return f.filled(nn.Conv2d(*sizes))


def _transposed(f: _Fields) -> nn.Module:
    sizes: list[Any] = [*_planes(f), f.pair("k"), f.pair("d"), f.padding(), f.pair("adj", 0)]
    return f.filled(nn.ConvTranspose2d(*sizes))


def _average_pool(f: _Fields) -> nn.Module:
    options = f.get("ceil_mode", False), f.get("count_include_pad", True)
    divisor = None if f.get("divide", True) else 1
    return nn.AvgPool2d(f.pair("k"), f.pair("d"), f.padding(), *options, divisor)


def _batch_norm(cls: type[nn.BatchNorm1d | nn.BatchNorm2d], f: _Fields) -> nn.Module:
    mean, eps = f.required("running_mean"), f.get("eps")
    affine = f.tensor("weight") is not None
    layer = cls(mean.numel(), eps, f.get("momentum"), affine, device=mean.device)
    if f.tensor("running_var") is None:  # until 2016 it kept 1 / sqrt(variance + eps)
        layer.running_var = (1 / f.required("running_std").square() - eps).clamp(min=0)
    return f.filled(layer)


def _dropout(f: _Fields) -> nn.Module:
    return nn.Dropout(f.get("p")) if f.get("v2", False) else Torch7Dropout(f.get("p"), maps=False)


def _threshold(f: _Fields) -> nn.Module:
    if f.all("threshold", "val") != [0, 0]:
        raise NotImplementedError("only a threshold and a value of 0 are supported")
    return nn.ReLU()


def _join(f: _Fields) -> nn.Module:
    dim = f.get("dimension")
    return nn.JoinTable(dim - (dim > 0), f.get("nInputDims", None))


def _prelu(f: _Fields) -> nn.Module:
    return f.filled(nn.PReLU(f.required("weight").numel()))


def _bilinear(f: _Fields) -> nn.Module:
    if (factor := f.get("scale_factor", None)) is not None:
        return nn.UpsamplingBilinear2d(scale_factor=factor)
    return nn.UpsamplingBilinear2d(f.all("oheight", "owidth"))


def _serial(f: _Fields) -> nn.Module:
    (child,) = f.children()
    return nn.Serial(child)


_LAYERS: dict[str, Callable[[_Fields], nn.Module]] = {
    "Sequential": lambda f: nn.Sequential(*f.children()),
    "Serial": _serial,
    "ConcatTable": lambda f: nn.ConcatTable(*f.children()),
    "ParallelTable": lambda f: nn.ParallelTable(*f.children()),
    "Concat": lambda f: nn.Sequential(nn.ConcatTable(*f.children()), _join(f)),
    "CAddTable": lambda _: nn.CAddTable(),
    "JoinTable": _join,
    "Identity": lambda _: nn.Identity(),
    "Contiguous": lambda _: nn.Identity(),
    "View": lambda f: nn.View(f.sizes(), num_input_dims=f.get("numInputDims", None)),
    "Reshape": lambda f: nn.Reshape(f.sizes(), batch_mode=f.get("batchMode", None)),
    "Linear": _linear,
    "TemporalConvolution": _temporal,
    "SpatialConvolution": _spatial,
    "SpatialConvolutionFast": _spatial_fast,
    "SpatialConvolutionMM": _spatial_fast,
    "SpatialConvolutionLocal": _spatial_local,
    "SpatialDilatedConvolution": _dilated,
    "SpatialFullConvolution": _transposed,
    "TemporalMaxPooling": lambda f: nn.TemporalMaxPooling(f.get("kW"), f.get("dW")),
    "SpatialMaxPooling": lambda f: nn.MaxPool2d(
        f.pair("k"), f.pair("d"), f.padding(), ceil_mode=f.get("ceil_mode", False)
    ),
    "SpatialAveragePooling": _average_pool,
    "SpatialAdaptiveMaxPooling": lambda f: nn.AdaptiveMaxPool2d(f.pair("")),
    "SpatialAdaptiveAveragePooling": lambda f: nn.AdaptiveAvgPool2d(f.pair("")),
    "BatchNormalization": lambda f: _batch_norm(nn.BatchNorm1d, f),
    "SpatialBatchNormalization": lambda f: _batch_norm(nn.BatchNorm2d, f),
    "SpatialCrossMapLRN": lambda f: nn.LocalResponseNorm(*f.all("size", "alpha", "beta", "k")),
    "Dropout": _dropout,
    "SpatialDropout": lambda f: Torch7Dropout(f.get("p"), maps=True),
    "SpatialZeroPadding": lambda f: nn.ZeroPad2d(f.sides()),
    "SpatialReflectionPadding": lambda f: nn.ReflectionPad2d(f.sides()),
    "SpatialReplicationPadding": lambda f: nn.ReplicationPad2d(f.sides()),
    "SpatialUpSamplingNearest": lambda f: nn.Upsample(scale_factor=f.get("scale_factor")),
    "SpatialUpSamplingBilinear": _bilinear,
    "PixelShuffle": lambda f: nn.PixelShuffle(f.get("upscaleFactor")),
    "MulConstant": lambda f: nn.MulConstant(f.get("constant_scalar")),
    "ReLU": lambda _: nn.ReLU(),
    "ReLU6": lambda _: nn.ReLU6(),
    "Threshold": _threshold,
    "LeakyReLU": lambda f: nn.LeakyReLU(f.get("negval")),
    "PReLU": _prelu,
    "ELU": lambda f: nn.ELU(f.get("alpha")),
    "HardTanh": lambda f: nn.Hardtanh(f.get("min_val", -1), f.get("max_val", 1)),
    "SoftPlus": lambda f: nn.Softplus(f.get("beta", 1), f.get("threshold", 20)),
    "Tanh": lambda _: nn.Tanh(),
    "Sigmoid": lambda _: nn.Sigmoid(),
    "LogSigmoid": lambda _: nn.LogSigmoid(),
    "SpatialSoftMax": lambda _: Torch7SoftMax(log=False),
    "SpatialLogSoftMax": lambda _: Torch7SoftMax(log=True),
    "SoftMax": lambda _: Torch7SoftMax(log=False),
    "LogSoftMax": lambda _: Torch7SoftMax(log=True),
}

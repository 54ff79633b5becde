"""Finding trained weights, and putting them into a model."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from faltung import nn, serialization
from faltung._core.extras import require
from faltung._core.tensor import Tensor
from faltung._io.plain import Record, is_module

Weights: TypeAlias = str | os.PathLike[str] | None

_Model = TypeVar("_Model", bound=nn.Module)

# What repositories, and their copies on disk, call the file of weights.
_FILE_NAMES = ("model.safetensors", "pytorch_model.bin")
_FILE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".tar", ".safetensors", ".ft", ".t7")
_REPOSITORY = re.compile(r"(?P<name>\w[\w.-]*/[\w.-]+)(@(?P<revision>.+))?", re.ASCII)
_TORCHVISION_NAMES = re.compile(r"DEFAULT|IMAGENET1K_V\d")
# Where training scripts put the weights in a checkpoint that holds more, the likeliest first.
_CHECKPOINT_ENTRIES = ("state_dict", "model_state_dict", "model", "net", "network")
# What data parallelism, `torch.compile` and activation checkpointing add to the keys, at any depth.
_WRAPPERS = ("module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_HOW = "give weights= a file, or a Hugging Face repository such as 'timm/resnet18.a1_in1k'"


def build(
    make: Callable[..., _Model], head: str, weights: Weights, options: dict[str, Any]
) -> _Model:
    """`make(**options)` with `weights` loaded. The linear layer `head` gets as many classes."""
    options.pop("progress", None)  # of a download, which is the hub client's business
    if options.pop("pretrained", False):
        raise NotImplementedError(f"pretrained=True is not supported; {_HOW}")
    if weights is None:
        return make(**options)
    saved = serialization.load(_locate(weights), "cpu", weights_only=False)
    state = _state_dict(saved, f"{head}.weight", weights)
    scores = state.get(f"{head}.weight")
    if isinstance(scores, Tensor) and scores.ndim == 2:
        classes = scores.shape[0]
        if options.setdefault("num_classes", classes) != classes:
            raise ValueError(
                f"{weights} has {classes} classes, not num_classes={options['num_classes']}; "
                f"leave that out, and then replace the layer '{head}'"
            )
    model = make(**options)
    model.load_state_dict(state)
    return model


def _locate(weights: str | os.PathLike[str]) -> Path:
    if not isinstance(weights, str | os.PathLike):
        raise TypeError(f"weights={weights!r} is not a path or a name; {_HOW}")
    path = Path(weights)
    if path.is_dir():
        for name in _FILE_NAMES:
            if (path / name).exists():
                return path / name
        raise FileNotFoundError(f"the folder {path} has neither {' nor '.join(_FILE_NAMES)}")
    # A mistyped file name is not sent to the hub.
    if path.exists() or not isinstance(weights, str) or path.suffix.lower() in _FILE_SUFFIXES:
        return path
    if _TORCHVISION_NAMES.fullmatch(weights):
        raise NotImplementedError(f"torchvision's name '{weights}' is not supported; {_HOW}")
    repository = _REPOSITORY.fullmatch(weights)
    return path if repository is None else _download(repository["name"], repository["revision"])


def _download(repository: str, revision: str | None) -> Path:
    needed_by = f"there is no file {repository}, and fetching it from Hugging Face"
    hub = require("huggingface_hub", extra="hub", needed_by=needed_by)
    failures = []
    for name in _FILE_NAMES:
        try:
            return Path(hub.hf_hub_download(repository, name, revision=revision))
        except hub.errors.EntryNotFoundError as error:
            failures.append(error)
    raise FileNotFoundError(
        f"could not get {' or '.join(_FILE_NAMES)} from {repository}: {failures[0]}"
    ) from failures[0]


def _tensors(saved: Any, prefix: str, seen: dict[int, Any]) -> Iterator[tuple[str, Tensor]]:
    """All that a checkpoint holds, by dotted path."""
    if isinstance(saved, Tensor):
        yield prefix.removesuffix("."), saved
    elif id(saved) not in seen:
        seen[id(saved)] = saved
        if isinstance(saved, nn.Module) or is_module(saved):
            saved = saved.state_dict()
        elif isinstance(saved, Record):
            saved = saved.dict_items or saved.state
        elif isinstance(saved, list | tuple):
            saved = dict(enumerate(saved))
        for key, value in saved.items() if isinstance(saved, Mapping) else ():
            path = "".join(f"{part}." for part in str(key).split(".") if part not in _WRAPPERS)
            yield from _tensors(value, prefix + path, seen)


def _state_dict(saved: Any, landmark: str, source: object) -> dict[str, Tensor]:
    """The weights in what a training script saved: those beside the key `landmark`."""
    tensors = dict(_tensors(saved, "", {}))
    if not any(tensors):
        raise ValueError(f"{source} holds a {type(saved).__name__}, which is not a state dict")
    prefixes = [key.removesuffix(landmark) for key in tensors if f".{key}".endswith(f".{landmark}")]

    def rank(prefix: str) -> list[int]:
        usual = _CHECKPOINT_ENTRIES
        return [usual.index(p) if p in usual else len(usual) for p in prefix.split(".")[:-1]]

    best = min(prefixes, key=rank, default="")
    if len(rivals := [prefix for prefix in prefixes if rank(prefix) == rank(best)]) > 1:
        raise ValueError(
            f"{source} holds several networks, under {rivals}; read it with faltung.load, and give "
            "one of them to load_state_dict"
        )
    others = tuple(prefix for prefix in prefixes if not best.startswith(prefix))
    own = (key for key in tensors if key.startswith(best) and not key.startswith(others))
    return {key.removeprefix(best): tensors[key] for key in own}

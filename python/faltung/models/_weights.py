"""Finding trained weights, and putting them into a model."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from faltung import nn, serialization
from faltung._core.extras import require
from faltung._core.tensor import Tensor

Weights: TypeAlias = str | os.PathLike[str] | None

_Model = TypeVar("_Model", bound=nn.Module)

# What repositories, and their copies on disk, call the file of weights.
_FILE_NAMES = ("model.safetensors", "pytorch_model.bin")
_FILE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".tar", ".safetensors", ".ft", ".t7")
_REPOSITORY = re.compile(r"(?P<name>\w[\w.-]*/[\w.-]+)(@(?P<revision>.+))?", re.ASCII)
_TORCHVISION_NAMES = re.compile(r"DEFAULT|IMAGENET1K_V\d")
# Where training scripts put the weights in a checkpoint that holds more.
_CHECKPOINT_ENTRIES = ("state_dict", "model_state_dict", "model")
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
    state = _state_dict(serialization.load(_locate(weights), "cpu"), weights)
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
        raise TypeError(f"got weights={weights!r}; {_HOW}")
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


def _state_dict(saved: Any, source: object) -> dict[str, Any]:
    """The weights in what a training script saved."""
    if isinstance(saved, Mapping):
        saved = next((saved[key] for key in _CHECKPOINT_ENTRIES if key in saved), saved)
    if isinstance(saved, nn.Module):
        saved = saved.state_dict()
    if not isinstance(saved, Mapping) or not all(isinstance(key, str) for key in saved):
        raise ValueError(f"{source} holds a {type(saved).__name__}, which is not a state dict")
    # A data-parallel wrapper puts its own name before every key.
    if all(key.startswith("module.") for key in saved):
        return {key.removeprefix("module."): value for key, value in saved.items()}
    return dict(saved)

"""`from_torch`: a model's members, and a recording for each of its modes."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map

from faltung._capture import turns
from faltung._core.tensor import Tensor
from faltung._pytorch.converted import Converted, Program, Recording, form_of
from faltung._pytorch.passes import Call, is_same, record
from faltung._pytorch.sandbox import sandbox
from faltung._pytorch.skeleton import Skeleton
from faltung._pytorch.vocabulary import copied, dtype_of

Modes = dict[str, bool]


@dataclass
class _Attempt:
    """A recording, the modes of all modules while it was made, and what it could not convert."""

    recording: Recording
    modes: Modes
    problems: list[str]

    def covers(self, modes: Modes) -> bool:
        asked = ["", *self.recording["modes"]]
        return all(modes[path] is self.modes[path] for path in asked)


def convert(model: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Converted:
    call: Call = tree_map(_for_pytorch, (tuple(args), dict(kwargs)))
    given, arguments, skeleton = _modes(model), _forms(model, call), Skeleton(model)
    if skeleton.problems:
        raise NotImplementedError(_listing("the model", skeleton.problems))
    with turns.lock():
        attempts = [_attempt(model, skeleton, call, training) for training in (False, True)]
        if not any(attempt.covers(given) for attempt in attempts):
            attempts.append(_attempt(model, skeleton, call, None))
    if next(attempt for attempt in attempts if attempt.covers(given)).problems:
        problems = dict.fromkeys(problem for attempt in attempts for problem in attempt.problems)
        advice = "" if attempts[0].problems else "\nTo convert it only to run, call eval() first."
        raise NotImplementedError(_listing("the model", [*problems]) + advice)

    converted = skeleton.root
    converted._program = Program(
        arguments=arguments,
        recordings=_recordings(attempts),
        contrary=[
            [path for path, mode in attempts[training].modes.items() if mode is not training]
            for training in (False, True)
        ],
    )
    for path, module in converted.named_modules():
        module.training = given[path]
    return converted


def _modes(model: torch.nn.Module) -> Modes:
    return {path: bool(module.training) for path, module in model.named_modules()}


def _for_pytorch(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return torch.from_dlpack(leaf.detach().cpu().clone())
    return torch.tensor(leaf.copy()) if isinstance(leaf, np.ndarray) else leaf


def _forms(model: torch.nn.Module, call: Call) -> dict[str, Any]:
    def ours(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            if leaf.device.type == "cpu" and dtype_of(leaf.dtype) is not None:
                return copied(leaf)
            raise TypeError(f"from_torch: an example cannot be {leaf.dtype} on {leaf.device}")
        if leaf is None or isinstance(leaf, int | float | str):
            return leaf
        raise TypeError(
            "from_torch: the example must be made of tensors, numbers, text and None, "
            f"but has a {type(leaf).__name__}"
        )

    args, kwargs = tree_map(ours, call)
    parameters = inspect.signature(model.forward).parameters.values()
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    names += [f"args[{number}]" for number in range(len(args))]
    return {
        name: form_of(value) for name, value in [*zip(names, args, strict=False), *kwargs.items()]
    }


def _attempt(
    model: torch.nn.Module, skeleton: Skeleton, call: Call, training: bool | None
) -> _Attempt:
    """In that mode, or with None in the modes that the model has."""
    is_own = training in (None, model.training)
    # In training, a norm may need more than one sample.
    doubled = tree_map(lambda x: torch.cat([x, x]) if getattr(x, "ndim", 0) else x, call)
    errors = []
    for example in [call, doubled] if training is not False else [call]:
        with sandbox(model):
            if training is not None:
                model.train()  # This empties the caches that some models fill in eval mode.
                model.train(training)
            modes = _modes(model)
            try:
                recording, problems = record(model, skeleton, example)
                return _Attempt(recording, modes, problems)
            except Exception as error:
                errors.append(error)
    if is_own:
        raise errors[0]
    nothing = Recording(modes={}, nodes=[], result=None, refusal=None)
    return _Attempt(nothing, modes, [f"forward raises {errors[0]!r}"])


def _recordings(attempts: Sequence[_Attempt]) -> list[Recording]:
    """Each holds for the modes that it read, and for its model's too where those do not tell."""
    for attempt in attempts:
        if attempt.problems:
            mode = "training" if attempt.modes[""] else "eval"
            refusal = _listing(f"the model in {mode} mode", attempt.problems)
            attempt.recording.update({"nodes": [], "result": None, "refusal": refusal})
            warnings.warn(refusal, stacklevel=4)
    recordings = [attempt.recording for attempt in attempts]
    if all(not each["modes"] and is_same(each, recordings[0]) for each in recordings):
        return recordings[:1]
    for attempt in attempts:
        asked, others = attempt.recording["modes"], [x for x in attempts if x is not attempt]
        if attempt.problems or any(asked.items() <= other.modes.items() for other in others):
            asked[""] = attempt.modes[""]
    return recordings


def _listing(subject: str, problems: Sequence[str]) -> str:
    return "\n- ".join([f"from_torch: {subject} cannot be converted:", *problems])

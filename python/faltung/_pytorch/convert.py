"""`from_torch`: a model's members, and a recording for each of its modes."""

import inspect
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map, tree_map_only

from faltung._capture import turns
from faltung._core.tensor import Tensor
from faltung._ops.random import get_rng_state, set_rng_state
from faltung._pytorch.converted import Converted, Program, Recording, form_of
from faltung._pytorch.explore import explore
from faltung._pytorch.passes import Arguments, Pass, Passes, TracingAids
from faltung._pytorch.sandbox import sandbox
from faltung._pytorch.skeleton import Skeleton
from faltung._pytorch.trace_builder import is_same, merge_branch, pruned
from faltung._pytorch.traces import Trace
from faltung._pytorch.vocabulary import copied, dtype_of

Modes = dict[str, bool]
# The folders of the place that ends a problem, as in "... (/home/me/model.py:12)".
_FOLDERS = re.compile(r"(?<= \()(?:[A-Za-z]:)?[/\\].*[/\\](?=.+:\d+\)$)", re.MULTILINE)


@dataclass
class _Attempt:
    """A trace, the modes that it read, those of all modules, and what it could not convert."""

    trace: Trace
    asked: Modes
    modes: Modes
    problems: list[str]

    def covers(self, modes: Modes) -> bool:
        return all(modes[path] is self.modes[path] for path in ["", *self.asked])


def convert(model: torch.nn.Module, examples: Sequence[Arguments]) -> Converted:
    calls: list[Arguments] = tree_map(_for_pytorch, list(examples))
    given, arguments = _modes(model), _forms(model, calls[0])
    for call in calls[1:]:
        # As text, since the order of a dict's keys numbers its tensors.
        if str(forms := _forms(model, call)) != str(arguments):
            raise ValueError(
                "from_torch: the examples may differ only in the sizes and values of their "
                f"tensors, but got {arguments} and {forms}"
            )
    with turns.lock(), ExitStack() as undo:
        undo.callback(set_rng_state, get_rng_state())
        if "torch._dynamo" in sys.modules:  # The model may be compiled, which would hide its ops.
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        if (skeleton := Skeleton(model)).problems:
            raise NotImplementedError(_listing("the model", skeleton.problems))
        attempts = [_Setting(model, skeleton, False).attempt(calls)]
        has_own_train = any(type(x).train is not torch.nn.Module.train for x in model.modules())
        if has_own_train or attempts[0].asked or attempts[0].problems:
            attempts.append(_Setting(model, skeleton, True).attempt(calls))
        else:
            attempts.append(replace(attempts[0], modes=dict.fromkeys(given, True)))
        if not any(attempt.covers(given) for attempt in attempts):
            attempts.append(_Setting(model, skeleton, None).attempt(calls))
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


def _forms(model: torch.nn.Module, call: Arguments) -> dict[str, Any]:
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


@dataclass
class _Setting:
    """The model in one mode, or with None in the modes that it has."""

    model: torch.nn.Module
    skeleton: Skeleton
    training: bool | None
    aids: TracingAids | None = None

    @contextmanager
    def _entered(self) -> Iterator[None]:
        with sandbox(self.model):
            if self.training is not None:
                self.model.train()  # This empties the caches that some models fill in eval mode.
                self.model.train(self.training)
            yield

    def _record(self, call: Arguments) -> Pass:
        with self._entered():
            traced, self.aids = Passes(self.model, self.skeleton, call).checked(self.aids)
        return traced

    def _record_example(self, call: Arguments) -> Pass:
        try:
            return self._record(call)
        except Exception as error:
            if self.training is not False:  # A norm may need more than one sample.
                with suppress(Exception):
                    return self._record(tree_map_only(torch.Tensor, _doubled, call))
            if self.training in (None, self.model.training):
                raise
            return Pass(Trace(nodes=[], result=None), {}, [f"forward raises {error!r}"])

    def attempt(self, calls: Sequence[Arguments]) -> _Attempt:
        first, *others = map(self._record_example, calls)
        with self._entered():
            attempt = _Attempt(first.trace, first.modes, _modes(self.model), first.problems)
        for other in others:
            attempt.asked |= other.modes
            attempt.problems += [each for each in other.problems if each not in attempt.problems]
            if not attempt.problems and not merge_branch(attempt.trace, other.trace):
                attempt.problems.append(
                    "forward runs different ops for the examples, and no size explains why"
                )

        def record(call: Arguments) -> Trace | None:
            with suppress(Exception):  # The model refuses these sizes.
                if not (other := self._record(call)).problems:
                    attempt.asked |= other.modes
                    return other.trace
            return None

        if not attempt.problems:
            explore(attempt.trace, self.skeleton.root, calls[0], record)
        return attempt


def _doubled(batch: torch.Tensor) -> torch.Tensor:
    return torch.cat([batch, batch]) if batch.ndim else batch


def _recordings(attempts: Sequence[_Attempt]) -> list[Recording]:
    """Each holds for the modes that it read, and for its model's too where those do not tell."""
    if not any(x.asked or x.problems or not is_same(x.trace, attempts[0].trace) for x in attempts):
        return [Recording(modes={}, trace=pruned(attempts[0].trace))]
    recordings = []
    for attempt in attempts:
        asked, trace = attempt.asked, pruned(attempt.trace)
        others = [other for other in attempts if other is not attempt]
        if attempt.problems or any(asked.items() <= other.modes.items() for other in others):
            asked = asked | {"": attempt.modes[""]}
        refusal = None
        if attempt.problems:
            mode = "training" if attempt.modes[""] else "eval"
            listing = _listing(f"the model in {mode} mode", attempt.problems)
            warnings.warn(listing, stacklevel=4)
            # It ends up in saved models, which must not name their author's folders.
            refusal = _FOLDERS.sub("", listing)
        recordings.append(Recording(modes=asked, trace=refusal or trace))
    return recordings


def _listing(subject: str, problems: Sequence[str]) -> str:
    return "\n- ".join([f"from_torch: {subject} cannot be converted:", *problems])

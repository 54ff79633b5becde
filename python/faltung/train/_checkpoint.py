"""Everything that the rest of a run depends on, saved after each epoch."""

import copy
import random
import sys
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from faltung import serialization
from faltung._ops.random import Generator, default_generator
from faltung.distributed import DataParallel
from faltung.nn._module import Module
from faltung.optim import Optimizer
from faltung.optim.lr_scheduler import LRScheduler
from faltung.train._history import History
from faltung.train._ranks import Ranks

_VERSION_KEY = "fit_checkpoint_version"
_VERSION = 1


def samplers_of(loader: Any) -> Iterator[Any]:
    """The loader, and the samplers within it."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    parts = (loader, batch_sampler, *(getattr(p, "sampler", None) for p in (loader, batch_sampler)))
    return iter({id(part): part for part in parts if part is not None}.values())


@dataclass
class Run:
    """The state of a call of `fit`."""

    model: Module
    loss: Any
    optimizer: Optimizer
    scheduler: LRScheduler | None
    loaders: Iterable[Any]
    ranks: Ranks
    history: History = field(default_factory=History)
    best_model: dict[str, Any] | None = None
    # As the run began. Later ones cannot tell a changed script from the work of a schedule.
    first_settings: dict[str, str] = field(default_factory=dict)

    @property
    def network(self) -> Module:
        """The model, whose keys are the same with and without `DataParallel`."""
        return self.model.module if isinstance(self.model, DataParallel) else self.model

    def _parts(self) -> dict[str, Any]:
        """The objects that have a `state_dict`. A loss may have parameters too."""
        parts: dict[str, Any] = {"model": self.network, "optimizer": self.optimizer}
        if self.scheduler is not None:
            parts["scheduler"] = self.scheduler
        if isinstance(self.loss, Module) and self.loss.state_dict():
            parts["loss"] = self.loss
        return parts

    def _settings(self) -> dict[str, str]:
        """The plain values in the optimiser's groups and in the scheduler, as text."""
        groups = self.optimizer.param_groups
        owners = {f" of group {i}" if len(groups) > 1 else "": g for i, g in enumerate(groups)}
        owners[" of the scheduler"] = self.scheduler.state_dict() if self.scheduler else {}
        return {
            f"{name}{where}": str(value)
            for where, owner in owners.items()
            for name, value in owner.items()
            if not name.startswith(("_", "param"))
        }

    def _generators(self) -> list[Generator]:
        owners = (part for loader in self.loaders for part in samplers_of(loader))
        found = (getattr(owner, "generator", None) for owner in owners)
        return [default_generator, *(g for g in found if isinstance(g, Generator))]

    def _random_state(self) -> dict[str, Any]:
        name, words, *rest = np.random.get_state(legacy=True)
        return {
            "faltung": [generator.get_state() for generator in self._generators()],
            "numpy": [name, np.asarray(words).tolist(), *rest],
            "python": random.getstate(),
        }

    def _set_random_state(self, state: dict[str, Any]) -> None:
        for generator, saved in zip(self._generators(), state["faltung"], strict=True):
            generator.set_state(saved)
        np.random.set_state(tuple(state["numpy"]))
        version, words, spare = state["python"]
        random.setstate((version, tuple(words), spare))

    def save(self, path: Path) -> None:
        first, *others = self.ranks.gather("the checkpoint of fit", self._random_state())
        if self.ranks.rank == 0:
            state = {
                _VERSION_KEY: _VERSION,
                **{name: part.state_dict() for name, part in self._parts().items()},
                "best_model": self.best_model,
                "first_settings": self.first_settings,
                "history": dict(self.history),
                "random": first,
                "random_of_other_ranks": others,
            }
            serialization.save(state, path)
        self.ranks.gather("the written checkpoint of fit", None)

    def resume(self, path: Path, quantities: set[str], shown: bool) -> None:
        """Goes on from the checkpoint, if there is one. Only rank 0 need see the file."""
        found, given = [], self._settings()
        self.first_settings = given
        if self.ranks.rank == 0:
            path.parent.mkdir(parents=True, exist_ok=True)
            found = [serialization.load(path, "cpu")] if path.exists() else []
        for state in self.ranks.gather("the resumption of fit", found)[0]:
            self._load(state, path, quantities)
            first_rate = {key: str(state["history"]["lr"][0]) for key in ("lr", "lr of group 0")}
            self.first_settings = state.get("first_settings", given | first_rate)
            if self.ranks.rank == 0:
                self._report(path, given, shown)

    def _report(self, path: Path, given: dict[str, str], shown: bool) -> None:
        """Says what was resumed, and which of the `given` settings the checkpoint overrode."""
        now = self._settings()
        overridden = {
            name: f"{name} is the checkpoint's {now[name]}, not {value}"
            for name, value in given.items()
            if name in now and value not in (now[name], self.first_settings.get(name))
        }
        if "last_epoch of the scheduler" in overridden:  # the objects of a run that was interrupted
            overridden.clear()
        rates = ", ".join(f"{float(g.get('lr', 'nan')):g}" for g in self.optimizer.param_groups)
        line = (
            f"fit: resumed {', '.join(self._parts())} from {path} "
            f"after epoch {self.history.epochs}, at learning rate {rates}"
        )
        if overridden:
            line += f". {'; '.join(overridden.values())}. New settings need a new checkpoint path"
        if shown:
            print(line, file=sys.stderr, flush=True)
        elif overridden:
            warnings.warn(line, stacklevel=4)

    def _load(self, state: Any, path: Path, quantities: set[str]) -> None:
        if not isinstance(state, dict) or _VERSION_KEY not in state:
            raise ValueError(
                f"fit: {path} exists, but is no checkpoint of fit; choose another path"
            )
        if state[_VERSION_KEY] > _VERSION:
            raise ValueError(f"fit: {path} was written by a newer version of faltung")
        parts, generators = self._parts(), self._generators()
        saved_parts = {"model", "optimizer", "scheduler", "loss"} & set(state)
        for what, saved, given in (
            ("state for", sorted(saved_parts), sorted(parts)),
            ("a history of", sorted(state["history"]), sorted(quantities)),
            ("random generators:", len(state["random"]["faltung"]), len(generators)),
        ):
            if saved != given:
                raise ValueError(
                    f"fit: {path} is from another run. It has {what} {saved}, not {given}; "
                    "delete it or choose another path to start afresh"
                )

        before = copy.deepcopy({name: part.state_dict() for name, part in parts.items()})
        try:
            for name, part in parts.items():
                part.load_state_dict(state[name])
        except BaseException as error:
            for name, part in parts.items():
                part.load_state_dict(before[name])
            error.add_note(f"while resuming from {path}; choose another path to start afresh")
            raise
        self.best_model = state["best_model"]
        self.history.update(state["history"])
        # A rank that the earlier run did not have keeps its own random streams.
        streams = [state["random"], *state.get("random_of_other_ranks", ())]
        if self.ranks.rank < len(streams):
            self._set_random_state(streams[self.ranks.rank])

"""The calls that the host makes anew in every replay of a step."""

import functools
from collections.abc import Callable
from threading import get_ident
from types import FunctionType
from typing import Any, TypeAlias

# Takes the call, and whether it has arguments.
Listener: TypeAlias = Callable[[Callable[[], Any], bool], Any]

# Of the threads that are recording. It is nearly always empty, which is quick to check.
listeners: dict[int, Listener] = {}


def keep_step_live(cls: type) -> None:
    """Makes the class's own `step` such a call, so that its counters and rates never freeze."""
    step = vars(cls).get("step")
    if not isinstance(step, FunctionType):
        return

    @functools.wraps(step)
    def live_step(self: Any, *args: Any, **kwargs: Any) -> Any:
        if listeners and (listener := listeners.get(get_ident())):
            return listener(functools.partial(step, self, *args, **kwargs), bool(args or kwargs))
        return step(self, *args, **kwargs)

    cls.step = live_step  # type: ignore[attr-defined]

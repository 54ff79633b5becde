"""Where the time of a run goes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import NamedTuple

from faltung import _native


class Step(NamedTuple):
    """One kernel, or several that ran as one."""

    name: str
    seconds: float


@dataclass
class Profile:
    """What `profile` has measured. Print it for a table.

    Attributes:
        steps: each step in the order in which it ran, with its `name` and `seconds`.
        seconds: the time of the whole block, including the Python between the steps.
    """

    steps: list[Step] = field(default_factory=list)
    seconds: float = 0.0

    def table(self, rows: int | None = 25) -> str:
        """The `rows` kinds of step that took longest, or with None all. Each name has one row."""
        times: dict[str, list[float]] = {}
        for name, seconds in self.steps:
            times.setdefault(name, []).append(seconds)
        ranked = sorted(times.items(), key=lambda item: -sum(item[1]))
        shown = ranked[:rows]
        if others := [seconds for _, each in ranked[len(shown) :] for seconds in each]:
            shown.append(("other steps", others))

        def line(name: str, seconds: float, calls: object) -> str:
            share = seconds / self.seconds if self.seconds else 0
            return f"{seconds * 1e3:9.3f} {share:6.1%} {calls:>6}  {name}"

        between = self.seconds - sum(step.seconds for step in self.steps)
        lines = [line(name, sum(each), len(each)) for name, each in shown]
        heading = f"{'ms':>9} {'share':>6} {'calls':>6}  step"
        return "\n".join([heading, *lines, line("between the steps", between, "")])

    def __str__(self) -> str:
        return self.table()


@contextmanager
def profile() -> Iterator[Profile]:
    """A context that times each kernel of this thread, and yields the `Profile` that it fills.

    A fused step of a frozen or compiled model counts as one kernel. On a GPU it sees only the time
    that it takes to queue the kernels.

    Examples:
        >>> with ft.profile() as times:
        ...     y = ft.ones(8, 8) @ ft.ones(8, 8)
        >>> times.steps[-1].name
        'matmul on (1, 8, 8)'
    """
    if _native.is_profiling():
        raise RuntimeError("profile: this thread is being profiled already")
    result, start = Profile(), perf_counter()
    _native.set_profiling(True)
    try:
        yield result
    finally:
        result.seconds = perf_counter() - start
        result.steps = [Step(*entry) for entry in _native.set_profiling(False)]

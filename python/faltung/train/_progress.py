"""Reporting on standard error: a line per epoch, and on a terminal a bar within the epoch."""

import shutil
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from faltung.train._evaluate import Meter

_BAR_WIDTH = 20
_SECONDS_BETWEEN_DRAWINGS = 0.1


class Progress:
    """Follows one epoch."""

    def __init__(self, epoch: int, epochs: int, loader: Iterable[Any], shown: bool) -> None:
        self._title = f"epoch {epoch + 1:>{len(str(epochs))}}/{epochs}"
        self._shown = shown
        self._live = shown and sys.stderr.isatty()
        self._batches = 0
        self._start = self._drawn_at = time.monotonic()
        self._drawn_width = 0
        try:
            # An iterator may be part of the way through its length.
            self._total = 0 if isinstance(loader, Iterator) else len(loader)  # type: ignore[arg-type]
        except TypeError:  # a stream need not know its length
            self._total = 0

    def advance(self, meter: Meter) -> None:
        self._batches += 1
        if not self._live or (now := time.monotonic()) - self._drawn_at < _SECONDS_BETWEEN_DRAWINGS:
            return
        self._drawn_at = now
        place = f"batch {self._batches}"
        if self._batches <= self._total:
            filled = _BAR_WIDTH * self._batches // self._total
            left = (now - self._start) * (self._total / self._batches - 1)
            place = (
                f"[{'#' * filled:.<{_BAR_WIDTH}}] {self._batches}/{self._total}, {left:.0f} s left"
            )
        line = f"{self._title}  {place}  {_listed(meter.means())}"
        self._draw(line[: shutil.get_terminal_size().columns - 1])

    def _draw(self, line: str) -> None:
        print(line.ljust(self._drawn_width), end="\r", file=sys.stderr, flush=True)
        self._drawn_width = len(line)

    def erase(self) -> None:
        if self._drawn_width:
            self._draw("")

    def finish(self, values: Mapping[str, float]) -> None:
        if self._shown:
            seconds = time.monotonic() - self._start
            print(f"{self._title}  {_listed(values)}  {seconds:.1f} s", file=sys.stderr, flush=True)


def _listed(values: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:#.4g}" for name, value in values.items())

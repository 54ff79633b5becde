"""The record of a run."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class History(dict[str, list[float]]):
    """For each quantity, its value in every epoch.

    The keys are `"loss"`, the metrics' names, those with `"val_"` in front, and `"lr"`.

    Attributes:
        best_epoch: the position in those lists at which the monitored quantity was best.
        stopped_early: whether `patience` ended the run.
    """

    best_epoch: int | None = None
    stopped_early = False

    @property
    def epochs(self) -> int:
        """The number of finished epochs."""
        return len(self.get("loss", ()))

    def _append(self, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self.setdefault(name, []).append(value)

    def plot(
        self, path: str | os.PathLike[str] | None = None, *, axes: Sequence[Axes] | None = None
    ) -> Figure:
        """Draws a panel for the loss and one for each metric, and saves it if given a `path`.

        Needs matplotlib. `axes` are panels of your own to draw into.
        """
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        names = [name for name in self if name != "lr" and not name.startswith("val_")]
        if not names:
            raise ValueError("History.plot: no epoch has finished")
        if axes is None:
            blank = Figure(figsize=(4.5 * len(names), 3.5), layout="constrained")
            axes = list(blank.subplots(1, len(names), squeeze=False)[0])
        for panel, name in zip(axes, names, strict=True):
            for label, key in ("training", name), ("validation", f"val_{name}"):
                if key in self:
                    panel.plot(range(1, self.epochs + 1), self[key], marker=".", label=label)
            panel.set_title(name, parse_math=False)
            panel.set_xlabel("epoch")
            panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            panel.grid(alpha=0.3)
            panel.legend()
        figure = axes[0].figure.figure
        if path is not None:
            figure.savefig(path)
        return figure

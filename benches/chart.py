"""Turns the timings of `layers.py --json` into a Markdown table and a chart."""

import argparse
import json
import timeit
from pathlib import Path
from typing import Any

import numpy as np
from layers import PASSES
from matplotlib import rc_context
from matplotlib.figure import Figure

import faltung as ft

Pairs = dict[str, list[dict[str, Any]]]


def ceilings() -> tuple[float, float]:
    """Operations per second of a large matrix product, and bytes per second of a large copy."""
    a, source = ft.ones(1536, 1536), ft.ones(1 << 26)
    target = source.clone()
    product, copy = (
        min(timeit.repeat(work, number=1, repeat=20))
        for work in (lambda: a @ a, lambda: target.copy_(source))
    )
    return 2 * len(a) ** 3 / product, 8 * len(source) / copy


def print_table(layers: Pairs) -> None:
    rate, bandwidth = ceilings()
    print(f"{rate / 1e9:.0f} GFLOP/s, {bandwidth / 1e9:.0f} GB/s\n")
    print("| Layer | Forward, ms | Ratio | Roofline | With backward, ms | Ratio | Roofline |")
    print("| --- |" + " ---: |" * 6)
    for name, rows in layers.items():
        cells = []
        for passes, row in zip((1, 3), rows, strict=True):
            floor = passes * max(row["flops"] / rate, row["bytes"] / bandwidth)
            ours, ratio = row["ours"], row["theirs"] / row["ours"]
            cells += [f"{ours * 1e3:.1f}", f"{ratio:.2f}", f"{floor / ours:.0%}"]
        print(f"| {name} | {' | '.join(cells)} |")


def draw(ratios: dict[str, dict[str, float]], caption: str, path: Path) -> None:
    """Bars for each name, one from each of two series of ratios."""
    names = list(dict.fromkeys(name for series in ratios.values() for name in series))
    figure = Figure(figsize=(8, 1 + len(names) / 4), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(names))
    for index, (label, series) in enumerate(ratios.items()):
        lengths = [series.get(name, 0) for name in names]
        axes.barh(places + 0.4 * index - 0.2, lengths, 0.4, label=label)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(yticks=places, yticklabels=names, ylim=(len(names), -1), xlabel=caption)
    figure.legend(loc="outside upper center")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "faltung"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timings", type=Path)
    parser.add_argument("chart", type=Path, help="an SVG file to write")
    args = parser.parse_args()
    rows = {row["name"]: row for row in json.loads(args.timings.read_text("utf-8"))}
    names = dict.fromkeys(name.split()[0] for name in rows)
    layers = {name: [rows[f"{name} {which}"] for which in PASSES] for name in names}
    print_table(layers)
    shown = {name: rows for name, rows in layers.items() if not name.startswith("fir.")}
    ratios = {
        label: {name: rows[index]["theirs"] / rows[index]["ours"] for name, rows in shown.items()}
        for index, label in enumerate(("forward", "forward and backward"))
    }
    draw(ratios, "PyTorch's time over faltung's", args.chart)


if __name__ == "__main__":
    main()

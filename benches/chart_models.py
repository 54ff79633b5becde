"""Turns the timings of `frozen.py --json` and `steps.py --json` into a table and a chart."""

import argparse
import json
import statistics
from collections.abc import Sequence
from pathlib import Path

from chart import ceilings, draw

LABELS = (
    "frozen, beside the faster of ONNX Runtime and OpenVINO",
    "compiled training step, beside eager PyTorch",
)


def median_rows(paths: Sequence[Path]) -> dict[str, dict[str, float]]:
    """Each model's timing from the run in which it had its median ratio."""
    runs = [json.loads(path.read_text("utf-8")) for path in paths]
    rows = {name: [run[name] for run in runs] for name in runs[0]}
    return {
        name: sorted(each, key=lambda row: row["theirs"] / row["ours"])[(len(runs) - 1) // 2]
        for name, each in rows.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("frozen", type=Path)
    parser.add_argument("steps", type=Path)
    parser.add_argument("chart", type=Path, help="an SVG file to write")
    parser.add_argument(
        "--again", type=Path, nargs=2, action="append", default=[], help="both files of another run"
    )
    args = parser.parse_args()
    runs = [
        median_rows(paths) for paths in zip((args.frozen, args.steps), *args.again, strict=True)
    ]
    rate, _ = ceilings()
    ratios = [{name: row["theirs"] / row["ours"] for name, row in run.items()} for run in runs]
    limits = [
        {name: row["theirs"] * rate / row["flops"] for name, row in run.items()} for run in runs
    ]

    print(f"{rate / 1e9:.0f} GFLOP/s\n")
    print("| Model | Frozen, ms | Ratio | Limit | Step, ms | Ratio | Limit |")
    print("| --- |" + " ---: |" * 6)
    for name in runs[0] | runs[1]:
        cells = [
            f"{run[name]['ours'] * 1e3:.1f} | {ratio[name]:.2f} | {limit[name]:.1f}"
            if name in run
            else "| |"
            for run, ratio, limit in zip(runs, ratios, limits, strict=True)
        ]
        print(f"| `{name}` | {' | '.join(cells)} |")
    means = (statistics.geometric_mean(ratio.values()) for ratio in ratios)
    print("| **Geometric mean** | | **{:.2f}** | | | **{:.2f}** | |".format(*means))
    draw(dict(zip(LABELS, ratios, strict=True)), "The peer's time over faltung's", args.chart)


if __name__ == "__main__":
    main()

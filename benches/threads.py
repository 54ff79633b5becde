"""How compiled training steps on the CPU gain from more threads, beside PyTorch."""

import os
from functools import partial

import harness
from harness import Case, Library, Work
from training import STEPS, training_step

COUNTS = [1, 2, 4, 8, 16]


def on_threads(count: int, case: Case, lib: Library) -> Work:
    lib.module.set_num_threads(count)
    return case(lib)


def main() -> None:
    args = harness.parser(__doc__).parse_args()
    most = args.threads or os.cpu_count() or 1
    cases: dict[str, Case] = {
        f"{name} on {count}": partial(
            on_threads, count, partial(training_step, *setup, is_compiled=True)
        )
        for name, setup in STEPS.items()
        for count in COUNTS
        if count <= most
    }
    harness.report(harness.run(cases, args, 1e-3))


if __name__ == "__main__":
    main()

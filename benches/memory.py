"""The peak memory of training steps above the imported library's, beside PyTorch's. Linux only."""

import importlib
import json
import resource
import subprocess
import sys

import harness
from training import STEPS, training_step


def measure(library: str, name: str, channels_last: bool) -> tuple[float, int]:
    """The peak in MiB, and the page faults of one step after the first few."""
    module = importlib.import_module(library)
    # Both libraries import parts of themselves on first use.
    module.optim.SGD(module.nn.Linear(1, 1).parameters(), lr=1).step()
    imported = resource.getrusage(resource.RUSAGE_SELF)
    step = training_step(*STEPS[name], harness.Library(module, "cpu", channels_last))
    for _ in range(3):
        step()
    warm = resource.getrusage(resource.RUSAGE_SELF)
    step()
    last = resource.getrusage(resource.RUSAGE_SELF)
    return (last.ru_maxrss - imported.ru_maxrss) / 1024, last.ru_minflt - warm.ru_minflt


def main() -> None:
    args = harness.parser(__doc__).parse_args()
    if args.worker:
        return print(json.dumps(measure(*json.loads(args.worker))))

    def ask(python: str, *request: object) -> list[float]:
        command = [python, __file__, "--worker", json.dumps(request)]
        return list(json.loads(subprocess.check_output(command)))

    for name in STEPS:
        if harness.is_chosen(name, args):
            ours, faults = ask(sys.executable, "faltung", name, True)
            # With the system's own allocator, which is the most frugal.
            theirs = min(ask(args.peer, "torch", name, layout)[0] for layout in (False, True))
            print(f"{name:<20} ours {ours:6.0f} MiB   PyTorch {theirs:6.0f} MiB   {faults} faults")


if __name__ == "__main__":
    main()

"""What importing faltung costs on top of NumPy, each time in a new interpreter."""

import json
import os
import statistics
import subprocess
import sys
import tempfile

RUNS = 11
# Each is timed after those before it. The last ones load when a program first names them.
MODULES = ["numpy", "faltung", "faltung.nn", "faltung.train"]
PROBE = f"""
import time

times = []
for module in {MODULES}:
    start = time.perf_counter()
    __import__(module)
    times.append(time.perf_counter() - start)
print(times)
"""


def main() -> None:
    # An extra first run compiles the bytecode that an installed package would have.
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
        command = [sys.executable, "-c", PROBE]
        outputs = [subprocess.check_output(command, env=env) for _ in range(RUNS + 1)]
    for module, *times in zip(MODULES, *map(json.loads, outputs[1:]), strict=True):
        median, least = statistics.median(times), min(times)
        print(f"import {module:<16} median {median * 1e3:6.1f} ms   least {least * 1e3:6.1f} ms")


if __name__ == "__main__":
    main()

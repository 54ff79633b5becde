"""Installs faltung into an empty environment outside the checkout, and uses it as a new user would.

The argument is a wheel, an sdist or a git URL. This runs on Linux, macOS and Windows.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

DEMO = Path(__file__).parents[1] / "examples" / "train_images.py"
MOST_WHEEL_BYTES = 10_000_000
LEAST_ACCURACY = 97.0

WITH_ONLY_NUMPY = """
import importlib, importlib.metadata, pathlib, pkgutil, sys
import faltung as ft
from faltung import nn

installed = {package.name for package in importlib.metadata.distributions()}
assert installed == {"faltung", "numpy"}, installed
package = pathlib.Path(ft.__file__).resolve().parent
assert package.is_relative_to(pathlib.Path(sys.prefix).resolve()), package
assert (package / "py.typed").exists() and (package / "_native.pyi").exists()

for module in pkgutil.walk_packages(ft.__path__, "faltung."):
    if "._" not in module.name:
        importlib.import_module(module.name)
try:
    ft.distributed.init()
except ImportError as error:
    assert "pip install 'mpi4py" in str(error), error
else:
    sys.exit("found an MPI")

ft.manual_seed(0)
x = ft.randn(256, 1, 32)
loader = ft.data.DataLoader(ft.data.TensorDataset(x, x[..., 2:] - x[..., :-2]), 32, num_workers=1)
model = nn.Conv1d(1, 1, 3)
history = ft.fit(model, loader, nn.MSELoss(), ft.optim.SGD(model.parameters(), 0.3), 2)
assert history["loss"][-1] < 1e-4, history
ft.save(model, "model.ft")
assert ft.equal(ft.load("model.ft")(x), model(x))
"""


def main(source: str) -> None:
    if source.endswith(".whl"):
        size = Path(source).stat().st_size
        print(f"{source}: {size / 1e6:.2f} MB", flush=True)
        if size > MOST_WHEEL_BYTES:
            sys.exit(f"the wheel is larger than {MOST_WHEEL_BYTES:,} bytes")
    if Path(source).is_file():
        source = str(Path(source).resolve())
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    with tempfile.TemporaryDirectory() as folder:
        venv.create(prefix := Path(folder, "env"), symlinks=os.name != "nt")
        python = prefix / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

        def run(*command: str | Path) -> str:
            output = subprocess.check_output(command, cwd=folder, env=environment, text=True)
            print(output, end="", flush=True)
            return output

        def install(*what: str) -> None:
            options = "--quiet", "--no-compile", "--disable-pip-version-check"
            run(sys.executable, "-m", "pip", "--python", python, "install", *options, *what)

        install(source)
        run(python, "-m", "faltung")
        run(python, "-c", WITH_ONLY_NUMPY)

        install("matplotlib", "scikit-learn")  # for the demo's picture and its digits
        found = re.search(r"test accuracy: ([\d.]+)%", run(python, shutil.copy(DEMO, folder)))
        if not found or float(found[1]) < LEAST_ACCURACY:
            sys.exit(f"the demo did not reach {LEAST_ACCURACY}%")


if __name__ == "__main__":
    main(*sys.argv[1:])

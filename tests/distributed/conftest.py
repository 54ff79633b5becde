"""Starting real ranks on this machine."""

import os
import shutil
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parent / "scripts"


@pytest.fixture
def mpiexec(tmp_path):
    """Runs one of the scripts on some ranks, in `tmp_path`, and returns the finished launcher."""
    launcher = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which(
        "mpiexec"
    )
    if not (launcher and find_spec("mpi4py")):
        pytest.skip("needs mpi4py and an MPI")

    def run(ranks, script, *arguments, check=True, **environment):
        paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        environment["PYTHONPATH"] = os.pathsep.join(str(Path(p).resolve()) for p in paths if p)
        command = [launcher, "-n", ranks, sys.executable, "-Werror", SCRIPTS / script, *arguments]
        with subprocess.Popen(
            list(map(str, command)),
            cwd=tmp_path,
            env=os.environ | environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                output = process.communicate(timeout=180)
            finally:
                process.terminate()  # which, unlike a kill, lets it end its ranks
        assert not check or process.returncode == 0, "".join(output)
        return subprocess.CompletedProcess(command, process.returncode, *output)

    return run

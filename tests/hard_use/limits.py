"""Running a test's body in a process of its own, with limits on its memory and time."""

import faulthandler
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

MIB = 1 << 20
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc, fork and RLIMIT_AS")


def memory(field):
    """A size from the process's status, such as `VmRSS`, in bytes."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) << 10


def cap_memory(spare):
    """Lets the process map this many more bytes, or any number for None."""
    import resource

    most = resource.getrlimit(resource.RLIMIT_AS)[1]
    resource.setrlimit(resource.RLIMIT_AS, (most, most))
    if spare is not None:
        resource.setrlimit(resource.RLIMIT_AS, (memory("VmSize") + spare, most))


def attempting(what, seconds=10):
    """Says what to blame if the process dies, and kills it after this much processor time."""
    os.write(1, f"{what}\n".encode())
    signal.setitimer(signal.ITIMER_PROF, seconds)


def run_alone(function, *arguments, **environment):
    """Calls a module-level function in a new interpreter."""
    tests = Path(__file__).parents[1]
    module = ".".join(Path(function.__code__.co_filename).relative_to(tests).with_suffix("").parts)
    code = f"import hard_use.limits as limits, {module} as m\n"
    code += f"limits.report_deaths(); m.{function.__name__}(*{arguments!r})"
    path = os.pathsep.join(filter(None, [str(tests), os.environ.get("PYTHONPATH")]))
    process = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"} | environment,
        capture_output=True,
        text=True,
        timeout=3600,
    )
    last = process.stdout.splitlines()[-1:]
    assert process.returncode == 0, f"status {process.returncode} after {last}\n{process.stderr}"
    return process.stdout


def report_deaths():
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)


def is_thorough():
    """Whether `--hypothesis-profile=thorough` asks for the long forms."""
    from hypothesis import settings

    return settings.get_current_profile_name() == "thorough"

"""Jobs of real MPI ranks. Most of the assertions are in the scripts."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import emulator


def test_gradients_equal_those_of_one_process(mpiexec):
    assert "all checks ran" in mpiexec(3, "gradients.py").stdout


def test_ranks_with_different_numbers_of_batches(mpiexec):
    output = mpiexec(3, "uneven.py").stdout
    assert "all checks ran" in output
    assert "the last rank finished" in output


def test_fit_equals_one_process_and_reports_once(mpiexec):
    job = mpiexec(3, "fitting.py")
    assert "all checks ran" in job.stdout
    assert job.stderr.count("epoch 3/3") == 1


@pytest.mark.parametrize(
    ("failure", "causes"),
    [
        ("raise", ["Traceback", "rank 1 ends the job: OSError: the disk is on fire"]),
        ("exit", ["no more licences", "rank 1 reached sys.exit"]),
        ("stall", ["TimeoutError: the other ranks did not answer within 2 s"]),
    ],
)
def test_a_failing_rank_ends_the_job_with_the_cause(mpiexec, failure, causes):
    job = mpiexec(2, "failing.py", failure, "run.ft", check=False)
    assert job.returncode != 0
    for cause in causes:
        assert cause in job.stderr


def test_a_killed_job_resumes_to_the_same_bits(mpiexec):
    killed = mpiexec(2, "failing.py", "kill", "run.ft", check=False)
    assert killed.returncode != 0
    assert "signal 9" in killed.stdout + killed.stderr
    resumed = mpiexec(2, "failing.py", "none", "run.ft")
    assert [line[:9] for line in resumed.stderr.splitlines()] == [
        "fit: resu",
        "epoch 3/4",
        "epoch 4/4",
    ]
    assert resumed.stdout == mpiexec(2, "failing.py", "none", "unbroken.ft").stdout


def test_ranks_divide_the_cores_unless_told_otherwise(mpiexec):
    first, second = json.loads(mpiexec(2, "machine.py", FALTUNG_NUM_THREADS="").stdout)
    assert first[1:] == [max(1, first[0] // 2), "0 of 2"]
    assert second[1:] == [5, "1 of 2"]


@pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="the emulator needs Linux and g++"
)
def test_on_emulated_gpus(mpiexec, tmp_path):
    environment = emulator.environment()
    driver = Path(environment["EMULATOR_BUILD"], "libcuda.so")
    source, library = Path(__file__).with_name("nccl.cpp"), tmp_path / "libnccl.so.2"
    subprocess.run([*emulator.COMPILER, source, driver, "-o", library], check=True)
    environment["LD_LIBRARY_PATH"] += f":{tmp_path}"
    assert "all checks ran" in mpiexec(2, "gpus.py", **environment).stdout

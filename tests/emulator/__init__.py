"""A stand-in for NVIDIA's driver and NVRTC, which runs the CUDA backend unchanged on the CPU."""

import hashlib
import os
import subprocess
from pathlib import Path

SOURCE = Path(__file__).parent
COMPILER = ["g++", "-std=c++17", "-O2", "-Wall", "-Werror", "-U_FORTIFY_SOURCE", "-shared", "-fPIC"]


def environment():
    """Builds the emulator if need be. Returns the variables that make a new process use it."""
    sources = sorted(path for path in SOURCE.iterdir() if path.suffix in (".cpp", ".h", ".cuh"))
    version = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
    build = SOURCE.parents[1] / "target" / "emulator" / version
    build.mkdir(parents=True, exist_ok=True)
    for source, library in [("driver.cpp", "libcuda.so"), ("nvrtc.cpp", "nvrtc.so")]:
        if not (build / library).exists():
            draft = build / f"{library}.{os.getpid()}"
            subprocess.run([*COMPILER, SOURCE / source, "-o", draft], check=True)
            draft.rename(build / library)
    libraries = [str(build), os.environ.get("LD_LIBRARY_PATH")]
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries)),
        "FALTUNG_NVRTC": str(build / "nvrtc.so"),
        "FALTUNG_CACHE_DIR": str(build),
        "EMULATOR_SOURCE": str(SOURCE),
        "EMULATOR_BUILD": str(build),
    }

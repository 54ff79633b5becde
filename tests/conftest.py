"""Fixtures, Hypothesis profiles and opt-in groups for the whole suite."""

import importlib
import importlib.util
import os
import pkgutil

import pytest
from hypothesis import HealthCheck, settings

import faltung as ft
from faltung import _native

# Tests with one of these markers run only when its environment variable is set.
OPT_IN = {
    "pytorch": ("FALTUNG_TEST_PYTORCH", "the path of a Python that has PyTorch"),
    "network": ("FALTUNG_TEST_NETWORK", "1 to allow downloads"),
    "huge": ("FALTUNG_TEST_HUGE", "1 on a machine with 16 GB of free memory"),
}

settings.register_profile(
    "quick",
    max_examples=20,
    deadline=None,
    derandomize="CI" in os.environ,
    print_blob=True,
    # The fixtures below hold settings, which examples can share.
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=500)
settings.load_profile("quick")

# Hypothesis also draws the constants of the modules that are loaded. With all of them loaded, a
# seeded test gets the same cases whichever tests ran before it.
if "CI" in os.environ:
    for module in pkgutil.walk_packages(ft.__path__, "faltung."):
        if not module.name.startswith("faltung._pytorch."):  # Most of those need PyTorch.
            importlib.import_module(module.name)

# These run in a Python that has PyTorch, as `.ci/pytorch` does.
collect_ignore = [] if importlib.util.find_spec("torch") else ["bridge"]


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU, or the emulator")
    for marker, (variable, value) in OPT_IN.items():
        config.addinivalue_line("markers", f"{marker}: opt in by setting {variable} to {value}")


def pytest_runtest_setup(item):
    for marker, (variable, value) in OPT_IN.items():
        if item.get_closest_marker(marker) and not os.environ.get(variable):
            pytest.skip(f"set {variable} to {value}")


@pytest.fixture(autouse=True)
def _seeded():
    ft.manual_seed(0)


@pytest.fixture
def gpu():
    """The name of a GPU, with full float32 precision."""
    if not ft.cuda.is_available():
        pytest.skip(f"GPU: {ft.cuda._describe()}")
    ft.cuda.set_tf32(False)
    yield "cuda"
    ft.cuda.set_tf32(True)
    ft.cuda.synchronize()


@pytest.fixture
def experimental(gpu):
    """A GPU with FALTUNG_CUDA_EXPERIMENTAL on."""
    before = _native.cuda_experimental()
    _native.cuda_set_experimental(True)
    yield gpu
    _native.cuda_set_experimental(before)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on each device."""
    return request.getfixturevalue("gpu") if request.param == "cuda" else "cpu"


@pytest.fixture(params=_native.available_isas())
def isa(request):
    """Runs a test on each instruction set that this processor has."""
    previous = _native.get_isa()
    _native.set_isa(request.param)
    yield request.param
    _native.set_isa(previous)

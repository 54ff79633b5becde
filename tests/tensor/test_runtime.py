import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import faltung as ft
from faltung import _native
from support import (
    as_tensor,
    assert_equal,
    assert_same_bits_on_any_threads,
    lay_out,
    run_python,
    sample,
)

MAIN = "import runpy; runpy.run_module('faltung', run_name='__main__')"


def test_the_environment_chooses_threads_and_instruction_set():
    lines = run_python(MAIN, FALTUNG_NUM_THREADS="3", FALTUNG_ISA="portable").stdout.splitlines()
    assert lines[:3] == [f"faltung {ft.__version__}", "instruction set: portable", "threads: 3"]
    assert lines[3].startswith("GPU: ")


@pytest.mark.parametrize(
    ("variable", "value"),
    [("FALTUNG_NUM_THREADS", "many"), ("FALTUNG_NUM_THREADS", "0"), ("FALTUNG_ISA", "mmx")],
)
def test_a_bad_variable_is_named_at_import(variable, value):
    process = run_python("import faltung", check=False, **{variable: value})
    assert f"ValueError: {variable} is '{value}'" in process.stderr


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="no CPU affinity here")
def test_threads_default_to_the_cpus_that_the_process_may_use():
    code = """
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import faltung
        print(faltung.get_num_threads())
    """
    assert run_python(code, FALTUNG_NUM_THREADS="").stdout == "1\n"


def test_import_loads_only_the_tensor_layer_and_the_rest_on_first_use():
    run_python("""
        import sys
        import faltung as ft
        assert not {"faltung.nn", "faltung.data", "numpy.random"} & set(sys.modules)
        assert all(hasattr(ft, name) for name in dir(ft))
        assert "faltung.nn" in sys.modules and not hasattr(ft, "nothing")
    """)


def test_conv_algorithm_holds_inside_its_block_on_its_thread():
    def current():
        name = _native.set_conv_algorithm("auto")
        _native.set_conv_algorithm(name)
        return name

    with ft.conv_algorithm("direct"), ThreadPoolExecutor(1) as pool:
        assert (current(), pool.submit(current).result()) == ("direct", "auto")
    assert current() == "auto"


def test_the_usual_preamble_of_a_pytorch_script_runs():
    ft.backends.cudnn.benchmark = True
    ft.use_deterministic_algorithms(True)
    ft.autograd.set_detect_anomaly(False)
    ft.random.manual_seed(4)
    ft.cuda.manual_seed_all(5)
    assert not ft.backends.mps.is_available()
    assert ft.initial_seed() == 5


@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "sliced"])
def test_results_and_gradients_have_the_same_bits_on_any_threads(layout):
    values = lay_out(sample(7, 33, 1201), layout)

    def compute():
        x = as_tensor(values, requires_grad=True)
        index = ft.randint(1201, (5000,))
        results = [
            x.sum(),
            x.sum(0),
            x.mean((0, 2)),
            x.var(2),
            x.norm(),
            x.softmax(1),
            x.cumsum(2),
            x.amax(1),
            x.tanh() * x[0],
            x[..., index],
            x @ x[0].t(),
            ft.randn_like(x) * x,
        ]
        return results + [ft.autograd.grad(y, x, ft.rand_like(y))[0] for y in results]

    assert_same_bits_on_any_threads(compute)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
def test_a_forked_child_computes_the_same_on_its_own_threads():
    run_python("""
        import os, signal
        import faltung as ft
        import faltung.nn.functional as F

        ft.set_num_threads(2)
        x, w = ft.randn(8, 16, 32, 32), ft.randn(16, 16, 3, 3)
        expected = F.conv2d(x, w)
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(0 if ft.equal(F.conv2d(x, w), expected) else 1)
        assert os.wait()[1] == 0
    """)


def test_python_threads_share_tensors_without_losing_updates():
    a, b, weight = ft.zeros(40_000), ft.zeros(40_000), ft.ones(100, requires_grad=True)
    start = threading.Barrier(4)

    def work(number):
        start.wait()
        for _ in range(100):
            # Opposite orders of two locks would deadlock.
            (a if number % 2 else b).add_(1).add_(b if number % 2 else a, alpha=0)
            (weight * 2).sum().backward()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert_equal(a + b, np.full(40_000, 400))
    assert_equal(weight.grad, np.full(100, 800))

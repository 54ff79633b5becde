"""What faltung does on machines that it cannot choose: each test describes one to the emulator."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import emulator
from support import run_python

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="the emulator needs Linux and g++"
)

REPORT = """
    import faltung as ft
    from faltung.__main__ import main

    main()
    try:
        print(ft.cuda.is_available(), (ft.ones(3, device="cuda") * 2).tolist())
    except RuntimeError as error:
        print(ft.cuda.is_available(), error)
"""
WORKS = "True [2.0, 2.0, 2.0]"


def run(code, **machine):
    return run_python(code, **emulator.environment() | machine).stdout.splitlines()


def test_without_a_driver():
    *_, gpu, outcome = run(REPORT, LD_LIBRARY_PATH="")
    if outcome == WORKS:
        pytest.skip("this machine has a driver")
    assert gpu.startswith("GPU: none: no NVIDIA driver")
    assert outcome.startswith("False cuda:0 is not available: no NVIDIA driver")


@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        ({"EMULATED_DRIVER": "11080"}, "supports CUDA 11.8, but 12.0 is needed"),
        ({"EMULATED_DRIVER": "0"}, "is the toolkit's stub"),
        ({"EMULATED_DEVICES": "0"}, "finds no GPU"),
        ({"FALTUNG_NVRTC": "/no/such/file"}, "FALTUNG_NVRTC names /no/such/file"),
        ({"FALTUNG_NVRTC": __file__}, "pip install nvidia-cuda-nvrtc-cu12"),
        ({"EMULATED_CAPABILITY": "37"}, "capability 3.7, which is too old"),
    ],
)
def test_an_unusable_gpu_says_why(machine, reason):
    *_, gpu, outcome = run(REPORT, **machine)
    assert gpu.startswith("GPU: none")
    assert outcome.startswith("False")
    assert reason in gpu
    assert reason in outcome


@pytest.mark.parametrize(
    "machine",
    [{"EMULATED_POOLS": "0"}, {"EMULATED_CAPABILITY": "75"}, {"EMULATED_CAPABILITY": "130"}],
)
def test_unusual_gpus_work(machine):
    *_, gpu, outcome = run(REPORT, **machine)
    assert gpu.startswith("GPU: CPU emulator (sm_")
    assert outcome == WORKS


def test_the_cache_survives_races_damage_and_a_folder_it_cannot_make(tmp_path):
    def attempt(folder):
        return run(REPORT, FALTUNG_CACHE_DIR=str(folder))[-1]

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(attempt, [tmp_path] * 3)) == [WORKS] * 3
    entries = {path: path.read_bytes() for path in (tmp_path / "kernels").iterdir()}
    assert len(entries) == 2
    for path, content in entries.items():
        path.write_bytes(content[:-100])
    assert attempt(tmp_path) == attempt(path / "below a file") == WORKS
    assert {path: path.read_bytes() for path in (tmp_path / "kernels").iterdir()} == entries


def test_an_upload_overlaps_unless_no_memory_can_be_pinned():
    code = """
        import ctypes
        import faltung as ft

        driver, x = ctypes.CDLL("libcuda.so"), ft.zeros(1 << 20)
        copies = [x.fill_(number).cuda() for number in range(32)]
        print(driver.emulated_side_bytes() >> 22, driver.emulated_waits())
        copies += [x.fill_(number).cuda() for number in range(32, 35)]
        print(all((copy.cpu() == number).all() for number, copy in enumerate(copies)))
        del copies
        ft.cuda.empty_cache()
        free, total = ft.cuda.mem_get_info()
        print(total - free < 100)
    """
    assert run(code) == ["32 0", "True", "True"]
    assert run(code, EMULATED_PINNING="0") == ["0 0", "True", "True"]


def test_ops_run_ahead_of_the_compiler_and_a_long_wait_is_explained(tmp_path):
    """The emulated compiler waits for a file, which appears only once all ops have returned."""
    gate = tmp_path / "gate"
    process = run_python(
        f"""
        import pathlib, time
        import faltung as ft

        x = ft.arange(3.0).cuda()
        for _ in range(3):
            x = x * 2 + ft.ones(3).cuda()
        time.sleep(5)
        pathlib.Path({str(gate)!r}).touch()
        print(x.tolist())
        x.exp()
        """,
        **emulator.environment() | {"FALTUNG_CACHE_DIR": str(tmp_path), "EMULATED_GATE": str(gate)},
    )
    assert process.stdout == "[7.0, 15.0, 23.0]\n"
    assert process.stderr.count("compiling GPU kernels") == 1
    assert len(list((tmp_path / "kernels").iterdir())) == 3


def test_products_of_transposed_views_all_run_on_hopper():
    code = """
        import ctypes
        import faltung as ft

        x = ft.ones(1, 16, 2, 16, dtype=ft.bfloat16, device="cuda", requires_grad=True)
        product = x.transpose(1, 2) @ x.permute(0, 2, 3, 1)
        product.backward(product.detach())
        ft.cuda.synchronize()
        has_loaded = ctypes.CDLL("libcuda.so").emulated_has_loaded
        print(has_loaded(b"faltung_hopper_matmul"), has_loaded(b"faltung_matmul"))
    """
    assert run(code, FALTUNG_CUDA_EXPERIMENTAL="1") == ["1 0"]


def test_the_taker_of_a_deferred_value_waits_for_its_kernel():
    code = """
        import ctypes
        import faltung as ft

        driver, norm = ctypes.CDLL("libcuda.so"), ft.nn.BatchNorm1d(2).cuda()
        with ft.no_grad():
            norm(ft.ones(3, 2, device="cuda")).__dlpack__(stream=2)
        print(driver.emulated_launches_handed_over(), driver.emulated_launches())
    """
    handed_over, launches = run(code)[0].split()
    assert handed_over == launches != "0"


@pytest.mark.parametrize("exchange", ["x.__dlpack__(stream=-1)", "ft.from_dlpack(capsule)"])
def test_no_work_is_held_back_once_memory_is_exchanged(tmp_path, exchange):
    """The capsule is a CPU tensor's, made to describe the memory of `x`."""
    code = f"""
        import ctypes, struct
        import faltung as ft

        driver, x = ctypes.CDLL("libcuda.so"), ft.ones(3).cuda()
        capsule, find = ft.ones(3).__dlpack__(), ctypes.pythonapi.PyCapsule_GetPointer
        find.restype, find.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
        ctypes.memmove(find(capsule, b"dltensor"), struct.pack("Pii", x.data_ptr(), 2, 0), 16)
        {exchange}
        x.exp()
        print(driver.emulated_launches())
    """
    assert run(code, FALTUNG_CACHE_DIR=str(tmp_path)) == ["1"]


def test_nothing_runs_after_a_kernel_that_failed_to_compile(tmp_path):
    code = """
        import faltung as ft

        x = ft.arange(3.0).cuda()
        for attempt in (lambda: (x * 2).tolist(), x.tolist):
            try:
                print(attempt())
            except RuntimeError as error:
                print("NVRTC failed" in str(error))
    """
    assert run(code, FALTUNG_CACHE_DIR=str(tmp_path), PATH="") == ["True", "True"]


def test_a_replay_is_one_graph_and_one_launch_for_all_parameters(tmp_path):
    lines = run(
        """
        import ctypes
        import faltung as ft

        driver = ctypes.CDLL("libcuda.so")
        model = ft.nn.Sequential(*(ft.nn.Linear(2, 2) for _ in range(40))).cuda()
        optimizer = ft.optim.Adam(model.parameters())

        @ft.cuda.graph
        def step():
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()

        x = ft.ones(1, 2, device="cuda")
        for _ in range(2):
            for _ in range(3):
                step()
            ft.cuda.synchronize()
            print(driver.emulated_launches(), driver.emulated_graph_launches())
        """,
        EMULATED_DRY_RUN=str(tmp_path / "loaded"),
    )
    launches, graphs = map(int, lines[0].split())
    assert (graphs, lines[1]) == (0, f"{launches + 3} 3")


@pytest.mark.parametrize(("layers", "launches"), [(20, 0), (40, 1)])
def test_a_steady_step_is_one_graph_with_few_changes(layers, launches):
    """Beyond 48 parameters the optimiser uploads a table, and its kernel comes after that."""
    lines = run(
        f"""
        import ctypes
        import faltung as ft
        from faltung._core.runtime import buffering_step

        driver = ctypes.CDLL("libcuda.so")
        model = ft.nn.Sequential(*(ft.nn.Linear(2, 2) for _ in range({layers}))).cuda()
        optimizer = ft.optim.Adam(model.parameters())

        @buffering_step()
        def step():
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()

        x = ft.ones(1, 2, device="cuda")
        for _ in range(2):
            for _ in range(5):
                step()
            ft.cuda.synchronize()
            counters = "launches graph_launches instantiations allocations node_updates".split()
            print(*(getattr(driver, f"emulated_{{name}}")() for name in counters))
        """
    )
    before, after = (map(int, line.split()) for line in lines)
    *counts, updates = ((b - a) / 5 for a, b in zip(before, after, strict=True))
    assert counts == [launches, 1, 0, 0]
    assert updates == 1 - launches  # Adam's corrections change with each step.


STEPS = """
    import faltung as ft
    from faltung._core.runtime import buffering_step

    buffered = buffering_step()(lambda x, scale: x * scale * scale)
    print([buffered(ft.ones(1).cuda(), float(scale)).item() for scale in range(5)])
    print(graphs := ft._native.cuda_graph_launches())

    def noise(x):
        return x + ft.rand_like(x)

    draws = []
    for step in noise, ft.cuda.graph(noise):
        ft.manual_seed(0)
        draws.append([step(ft.ones(1).cuda()).item() for _ in range(7)])
    print(draws[0] == draws[1], ft._native.cuda_graph_launches() - graphs)
"""


@pytest.mark.parametrize(
    ("machine", "graphs"),
    [
        ({}, 4),
        ({"EMULATED_POOLS": "0"}, 4),
        ({"EMULATED_INSTANTIATING": "0"}, 0),
        ({"EMULATED_GRAPH_LAUNCHING": "0"}, 0),
        ({"EMULATED_UPDATING": "0"}, 2),
    ],
)
def test_a_graph_that_the_driver_refuses_runs_kernel_by_kernel(machine, graphs):
    assert run(STEPS, **machine) == ["[0.0, 1.0, 4.0, 9.0, 16.0]", str(graphs), f"True {graphs}"]


def test_a_step_on_two_gpus_is_not_replayed():
    code = """
        import faltung as ft

        other = ft.ones(1, device="cuda:1")
        step = ft.cuda.graph(lambda x: (x + 1, other + 1))
        try:
            list(map(step, [ft.ones(1, device="cuda")] * 2))
        except RuntimeError as error:
            print(error)
    """
    assert run(code) == ["cuda.graph: the step cannot be replayed, since it uses more than one GPU"]


def test_ever_new_shapes_keep_memory_in_proportion_to_the_peak():
    code = """
        import faltung as ft
        from faltung._core.runtime import buffering_step

        for size in range(1 << 20, (1 << 20) + 40):
            with buffering_step():
                ft.empty(size, device="cuda")
            assert ft.cuda.memory_reserved() <= 5 * ft.cuda.max_memory_allocated()
        print(ft.cuda.mem_get_info()[1] // 8 > 10 * ft.cuda.max_memory_allocated())
    """
    assert run(code, EMULATED_MEMORY=str(8 << 30)) == ["True"]


def test_the_memory_that_graphs_keep_is_bounded_and_gives_way():
    code = """
        import faltung as ft
        from faltung._core.runtime import buffering_step

        @buffering_step()
        def step(size):
            return (ft.ones(size, device="cuda") * 2 * 3)[0]

        for size in range(1 << 14, (1 << 14) + 40):
            assert step(size).item() == 6
            assert 0 <= ft.cuda.memory_reserved() - ft.cuda.memory_allocated() <= 1 << 19
        step(1 << 15)
        print(ft.empty((4 << 20) - 1000, dtype=ft.uint8, device="cuda").numel())
    """
    assert run(code, EMULATED_MEMORY=str(4 << 20)) == [str((4 << 20) - 1000)]


def test_a_step_holds_back_no_kernel_on_exchanged_memory():
    code = """
        import ctypes
        import faltung as ft
        from faltung._core.runtime import buffering_step

        driver, own, lent = ctypes.CDLL("libcuda.so"), ft.ones(3).cuda(), ft.ones(3).cuda()
        capsule = lent.__dlpack__(stream=-1)

        @buffering_step()
        def step():
            for tensor in own, lent:
                tensor.mul_(2)
                print(driver.emulated_launches())
            own.mul_(2).data_ptr()
            print(driver.emulated_launches())

        step()
    """
    assert run(code) == ["0", "2", "3"]


def test_a_long_compiled_function_starts_before_it_returns():
    code = """
        import ctypes
        import faltung as ft

        @ft.compile
        def function(x):
            for _ in range(300):
                x = x.flip(0)
            print(ctypes.CDLL("libcuda.so").emulated_graph_launches())
            return x

        print(function(ft.arange(2.0).cuda()).tolist())
    """
    graphs, result = run(code)
    assert int(graphs) > 0
    assert result == "[0.0, 1.0]"


def test_training_neither_waits_nor_compiles_for_new_lengths(tmp_path):
    """Without running them, the emulator notes each kernel that is loaded."""
    loaded = tmp_path / "loaded"
    lines = run(
        f"""
        import ctypes, pathlib
        import faltung as ft
        from faltung import nn

        model = nn.Sequential(
            nn.Conv1d(1, 32, 9, 2, "same"), nn.BatchNorm1d(32), nn.ReLU(), nn.MaxPool1d(2),
            nn.Conv1d(32, 32, 5, groups=32), nn.Dropout(), nn.Conv1d(32, 64, 3),
            nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, 10),
        ).cuda()
        optimizer = ft.optim.AdamW(model.parameters())
        for first in (4, 40):
            for batch in range(first, first + 12):
                x, y = ft.randn(batch, 1, 3000 + 37 * batch).cuda(), ft.zeros(batch).long().cuda()
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x), y).backward()
                optimizer.step()
            ft._native.cuda_finish_compiling()
            print(len(pathlib.Path({str(loaded)!r}).read_text().split()))
        print(ctypes.CDLL("libcuda.so").emulated_waits())
        """,
        EMULATED_DRY_RUN=str(loaded),
    )
    assert lines[0] == lines[1]
    assert lines[2] == "0"

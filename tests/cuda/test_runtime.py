"""Memory, streams and errors on a GPU."""

import threading

import numpy as np
import pytest

import faltung as ft
from support import assert_equal, run_python

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]


def test_running_out_of_memory_is_an_error_that_loses_nothing():
    kept = ft.arange(5, device="cuda")
    total = ft.cuda.get_device_properties().total_memory
    for size in (total, 2**55):
        with pytest.raises(MemoryError, match=f"{size} bytes on cuda:0"):
            ft.empty(size, dtype=ft.uint8, device="cuda")
    assert (kept + 1).tolist() == [1, 2, 3, 4, 5]


def test_memory_is_counted_and_given_back():
    ft.cuda.reset_peak_memory_stats()
    before = ft.cuda.memory_allocated()
    block = ft.empty(1 << 20, device="cuda")
    assert ft.cuda.memory_reserved() >= ft.cuda.memory_allocated() == before + (4 << 20)
    del block
    ft.cuda.empty_cache()
    assert ft.cuda.memory_allocated() == before
    assert ft.cuda.max_memory_allocated() == before + (4 << 20)
    free, total = ft.cuda.mem_get_info()
    assert 0 < free < total


@pytest.mark.parametrize("length", [3, 500])
def test_a_bad_index_is_reported_once_by_the_next_read(length):
    values = ft.zeros(4, device="cuda")
    index = ft.tensor([0] * (length - 1) + [7], device="cuda")
    for op in (values.gather, lambda dim, index: values.scatter(dim, index, 1.0)):
        op(0, index)
        with pytest.raises(IndexError, match="index 7 is out of range for dimension 0 of size 4"):
            values.tolist()
        assert values.tolist() == [0, 0, 0, 0]


def test_devices_do_not_mix():
    with pytest.raises(RuntimeError, match=r"cuda:0.*cpu|cpu.*cuda:0"):
        ft.ones(2, device="cuda") + ft.ones(2)
    with pytest.raises(RuntimeError, match="cuda:99 is not available"):
        ft.ones(2, device="cuda:99")
    with pytest.raises(ValueError, match="expected a CUDA device"):
        ft.cuda.synchronize("cpu")


def test_a_second_gpu():
    if ft.cuda.device_count() < 2:
        pytest.skip("there is one GPU")
    first = ft.tensor([1.0, 2.0], device="cuda:0", requires_grad=True)
    second = first.to("cuda:1").square()
    second.sum().backward()
    assert (str(second.device), first.grad.tolist()) == ("cuda:1", [2, 4])
    with pytest.raises(RuntimeError, match="cuda:1"):
        first + second


def test_threads_share_a_gpu():
    results = {}

    def count(start):
        x = ft.full((100,), start, device="cuda")
        for _ in range(50):
            x = x + 1
        results[start] = x.sum().item()

    threads = [threading.Thread(target=count, args=(start,)) for start in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {start: 100 * (start + 50) for start in range(4)}


def test_a_forked_child_is_refused_and_the_parent_carries_on():
    output = run_python("""
        import os, warnings
        import faltung as ft

        warnings.simplefilter("ignore")
        x = ft.ones(3, device="cuda")
        if os.fork() == 0:
            for attempt in (lambda: x + 1, x.tolist, lambda: ft.ones(3, device="cuda")):
                try:
                    attempt()
                except RuntimeError as error:
                    print(error)
            del x
            print(ft.cuda.is_available(), ft.ones(3).sum().item(), flush=True)
            os._exit(0)
        print(os.wait()[1], x.sum().item())
    """).stdout.splitlines()
    assert ["forked child" in line for line in output[:3]] == [True] * 3
    assert output[3:] == ["False 3.0", "0 3.0"]


def test_dlpack_shares_device_memory():
    x = ft.arange(6.0, device="cuda").view(2, 3).t()
    shared = ft.from_dlpack(x)
    shared += 1
    assert (x.__dlpack_device__(), shared.data_ptr()) == ((2, 0), x.data_ptr())
    assert_equal(x, [[1, 4], [2, 5], [3, 6]])
    with pytest.raises(ValueError, match="no CUDA stream"):
        x.__dlpack__(stream=0)


def test_dlpack_offers_a_copy_on_the_cpu():
    x = ft.arange(3.0, device="cuda")
    assert np.from_dlpack(x, device="cpu").tolist() == [0, 1, 2]
    with pytest.raises(BufferError, match="is on cuda:0"):
        np.from_dlpack(x, device="cpu", copy=False)


def test_dlpack_keeps_in_order_with_a_stream_of_pytorch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no GPU")
    with torch.cuda.stream(torch.cuda.Stream()):
        check_round_trip(torch.zeros(1 << 26, device="cuda"), torch.from_dlpack)


def test_dlpack_keeps_in_order_with_a_stream_of_cupy():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        check_round_trip(cupy.zeros(1 << 26, cupy.float32), cupy.from_dlpack)


def check_round_trip(theirs, take):
    """Each side queues far more than the other would wait for by chance."""
    # The first round may wait for compilers instead.
    for rounds in (1, 2):
        for _ in range(200):
            theirs += 1
        ours = ft.from_dlpack(theirs)
        for _ in range(200):
            ours += 1
        theirs = take(ours)
        assert float(theirs.min()) == float(theirs.max()) == 400 * rounds

"""Compiles the CUDA kernels with a real NVRTC, and fails on any warning or spilled register.

It needs no GPU. A sample of ops runs on the emulated driver, which takes the compiled kernels but
does not run them, so each is compiled exactly as the library asks for it.

    PYTHONPATH=tests python tests/cuda/compile_kernels.py FOLDER...

Each folder has a wheel of NVRTC installed in it. With FALTUNG_TEST_HUGE=1, the experimental kernels
are compiled for every benchmark layer too.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import emulator
import faltung as ft
import faltung.nn.functional as F
from faltung import _native

ROOT = Path(__file__).parents[2]
CAPABILITIES = [75, 80, 90]
HOPPER_KERNELS = ["hopper_gather", "hopper_matmul", "hopper_weight_grad", "unfold", "add_overlaps"]
FLOATS = [ft.float32, ft.float64]


def new(*shape, dtype=ft.float32):
    return ft.empty(shape, dtype=dtype, device="cuda", requires_grad=dtype.is_floating_point)


def differentiate(output):
    output.backward(ft.empty_like(output))


def formulas():
    """Each row of the table, in each type that it computes in."""
    table = (ROOT / "rust/src/backend/pointwise.rs").read_text()
    dtypes = {"Float": FLOATS, "Bits": [ft.int64]}
    for domain, name, inputs in re.findall(r"(\w+) \w+: (\w+)\(([\w, ]+)\) =", table):
        for dtype in dtypes.get(domain, [*FLOATS, ft.int64]):
            operands = [new(8, dtype=dtype) for _ in inputs.split(",")]
            if name == "where":
                operands[0] = new(8, dtype=ft.bool)
            yield _native.Pointwise(name), *operands


def convolution(layer, dtype):
    kind = f"Conv{'Transpose' * layer['transposed']}{len(layer['size'])}d"
    sizes = (layer[key] for key in ("c_in", "c_out", "kernel", "stride", "padding"))
    module = getattr(ft.nn, kind)(*sizes, dilation=layer["dilation"], groups=layer["groups"])
    x = new(layer["batch_gpu"], *layer["size"], layer["c_in"], dtype=dtype)
    differentiate(module.to("cuda", dtype)(x.movedim(-1, 1)))


def volumes(dtype, thorough):
    """3-D layers with each width of tile, and with channels that fill no vector."""
    layers = [(64, 128, 1), (3, 64, 2), (32, 32, 2), (1, 8, 1), (64, 64, 1), (128, 256, 2)]
    for inputs, outputs, stride in layers if thorough else layers[:2]:
        layer = ft.nn.Conv3d(inputs, outputs, 3, stride, 1).to("cuda", dtype)
        differentiate(layer(new(8, 16, 56, 56, inputs, dtype=dtype).movedim(-1, 1)))


def other_ops(dtype):
    x, index = new(4, 8, 100, 10, dtype=dtype), new(4, 8, 100, 10, dtype=ft.int64)
    _ = x.sum(2), x.amax(1), x.argmax(1), x.argsort(1), x.cumsum(2), x.to(ft.int64), x.float()
    _ = x.gather(2, index), x.scatter(1, index, x), x.scatter_add(2, index, x)
    _ = x.flip(2), x.transpose(2, 3).contiguous(), ft.randint(9, (9,), device="cuda")


def float_ops(dtype):
    x, matrix = new(4, 8, 100, 10, dtype=dtype), new(200, 200, dtype=dtype)
    _ = ft.rand_like(x), ft.randn_like(x), x.prod(1), x.amin(1), x.argmin(1), x.norm()
    norm = ft.nn.BatchNorm2d(8).to("cuda", dtype)
    for layer in (norm, ft.nn.MaxPool2d(2), ft.nn.AvgPool2d(2), ft.nn.Dropout(), ft.nn.Softmax(1)):
        differentiate(layer(x))
    for activation in (F.silu, F.hardswish, F.leaky_relu):
        differentiate(activation(norm(x)))
    differentiate(ft.compile(lambda: (x * x + 1).sigmoid())())
    differentiate(F.max_pool2d(x[:, :3], 2, return_indices=True)[0])
    differentiate(norm.eval()(x).log_softmax(1))
    for groups, length in [(2, 10), (4, 1000)]:
        normalized = F.group_norm(x, groups, norm.weight, norm.bias)
        differentiate(F.layer_norm(normalized.reshape(-1, length), [length]))
    for images in (x, x.contiguous(memory_format=ft.channels_last)):
        differentiate(F.interpolate(images, scale_factor=2, mode="bilinear"))
    for columns in (10, 30, 200):
        differentiate(matrix @ matrix[:, :columns])
        images = new(columns, columns, 3, 3, dtype=dtype)
        differentiate(F.local_conv2d(images, new(2, 2, columns, columns, 2, 2, dtype=dtype)))
    for blocked in (False, True):
        differentiate(F.response_norm(x, 3, cross_map=True, blocked=blocked))
    for optimizer in (ft.optim.SGD, ft.optim.Adam):
        optimizer(norm.parameters(), 0.1).step()
        many = [new(1, dtype=dtype) for _ in range(50)]
        for parameter in many:
            parameter.grad = ft.empty_like(parameter)
        optimizer(many, 0.1).step()


def bfloat16_ops():
    """Each width of vector and of copy that bfloat16's own kernels have."""
    for channels in (64, 12, 6, 3):
        x = new(4, 9, 9, channels, dtype=ft.bfloat16).movedim(-1, 1)
        norm = ft.nn.BatchNorm2d(channels).cuda()
        differentiate(F.avg_pool2d(F.max_pool2d((norm(x) + x).relu(), 2), 2))
        differentiate(F.silu(norm(x)) + F.hardswish(norm(x)) + F.relu6(norm(x)))
        differentiate(norm.eval()(x).relu())
    for size in (4096, 1020, 510, 255):
        linear(size, size)


def widest_products():
    """The largest tile of ordinary cores, in each of its layouts."""
    differentiate(F.linear(new(8192, 1024), new(2048, 1024)))
    differentiate(new(4096, 1024).T @ new(2048, 4096).T)


def linear(size, depth):
    x, weight, bias = (new(*shape, dtype=ft.bfloat16) for shape in [(size, depth)] * 2 + [[size]])
    differentiate(F.linear(x, weight, bias))
    differentiate(x[:64, :64].T @ weight[:64, :64].T)


def jobs(thorough):
    """Every kernel; if `thorough`, with every formula, dtype and benchmark layer."""
    layers = json.loads((ROOT / "benches/layers.json").read_text())
    yield from list(formulas())[:: 1 if thorough else 29]
    for dtype in (
        [*FLOATS, ft.float16, ft.int64, ft.int16, ft.uint8, ft.bool] if thorough else [ft.float32]
    ):
        yield other_ops, dtype
    for dtype in FLOATS if thorough else [ft.float32]:
        yield float_ops, dtype
    yield from [(other_ops, ft.bfloat16), (float_ops, ft.bfloat16), (bfloat16_ops,)] * thorough
    yield (widest_products,)
    for dtype in [*FLOATS, ft.bfloat16] if thorough else [ft.float32]:
        yield volumes, dtype, thorough
    some = "resnet.stem resnet.layer1 dcgan.up resnext.grouped mobilenet.dw3_down fir.1025"
    for layer in layers:
        if thorough or layer["name"] in some.split():
            yield convolution, layer, ft.float32
        if layer["name"] in some.split()[: 5 if thorough else 1]:
            yield convolution, layer, ft.float64
        if layer["name"] in (some.split() if thorough else ["resnet.layer1"]):
            yield convolution, layer, ft.bfloat16


def experimental_jobs(thorough):
    """Lists of jobs, each with the tile that it forces on Hopper's kernels."""
    layers = json.loads((ROOT / "benches/layers.json").read_text())
    dtypes, named = [ft.float32, ft.bfloat16], {layer["name"]: layer for layer in layers}
    grouped = named["resnext.grouped"]
    some = [named["fir.1025"], grouped, *[grouped | {"groups": 16}] * thorough]
    yield None, [(convolution, layer, dtype) for layer in some for dtype in dtypes[: 1 + thorough]]
    if ft.cuda.get_device_capability() != (9, 0):
        return
    if os.environ.get("FALTUNG_TEST_HUGE"):
        yield None, [(convolution, layer, dtype) for layer in layers for dtype in dtypes]
    yield None, [(convolution, named["resnet.stem"], dtypes[thorough])]
    # The two versions of NVRTC share the pairs of a tile and a dtype.
    for tile in range(7):
        yield tile, [(convolution, named["whisper.conv1"], dtypes[(tile + thorough) % 2])]
        yield tile, [(linear, 256, 16384) if tile % 2 == thorough else (linear, 4096, 64)]


def work(folder, thorough):
    _native.cuda_set_package_folders([folder])

    def attempt(job):
        try:
            job[0](*job[1:])
        except RuntimeError as error:
            return str(error)

    with ThreadPoolExecutor(ft.get_num_threads()) as pool:
        failures = set(filter(None, pool.map(attempt, jobs(thorough))))
        _native.cuda_set_experimental(True)
        for tile, some in experimental_jobs(thorough):
            _native.cuda_force_tile(tile)
            failures |= set(filter(None, pool.map(attempt, some)))
    print(f"{ft.cuda._describe()}", *sorted(failures)[:10], sep="\n\n", flush=True)
    return bool(failures)


def check(folder, capability, thorough):
    """Runs `work` on an emulated GPU. Returns whether all is well."""
    with tempfile.TemporaryDirectory() as scratch:
        loaded = Path(scratch, "loaded")
        machine = emulator.environment() | {
            "EMULATED_DRY_RUN": str(loaded),
            "EMULATED_CAPABILITY": str(capability),
            "EMULATED_DEVICES": "1",
            "EMULATED_MEMORY": str(1 << 40),
            "EMULATED_MULTIPROCESSORS": "132",
            "FALTUNG_CUDA_STRICT": "1",
            "FALTUNG_NVRTC": "",
        }
        command = [sys.executable, __file__, "--work", Path(folder).resolve(), "all" * thorough]
        if subprocess.run(command, env=os.environ | machine).returncode:
            return False
        compiled = loaded.read_text().split()
    sources = "".join(path.read_text() for path in ROOT.glob("cuda/*.cu"))
    kernels = re.findall(r"^DEV void (\w+)\(const \w+Args& args\)", sources, re.MULTILINE)
    kernels = [name for name in kernels if f" {name}(args);" not in sources]  # parts of others
    if capability != 90:
        kernels = [name for name in kernels if name not in HOPPER_KERNELS]
    missing = [name for name in kernels if f"faltung_{name}" not in compiled]
    print(f"  {len(compiled)} variants of {len(kernels)} kernels")
    if missing:
        print(f"  nothing here launches {', '.join(missing)}: add an op that does")
    return not missing


def main():
    if sys.argv[1] == "--work":
        return work(sys.argv[2], bool(sys.argv[3]))
    # The first NVRTC, on the newest chip, gets the long list.
    machines = [(folder, capability) for folder in sys.argv[1:] for capability in CAPABILITIES]
    outcomes = [check(*m, thorough=m == (sys.argv[1], CAPABILITIES[-1])) for m in machines]
    return not all(outcomes)


if __name__ == "__main__":
    sys.exit(main())

"""How training ResNet-18 scales over ranks: mpiexec -n 2 python benches/distributed.py

Three kinds of step take turns, each with a full batch per rank: rank 0 while the others sleep; all
ranks at once without a message, which is the most that the machine allows; and all ranks under
DataParallel. The ratios are medians over the turns.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import networks

import faltung as ft
from faltung import distributed as dist


def training_step(model: ft.nn.Module, batch: int) -> Callable[[], None]:
    optimizer = ft.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    x = ft.randn(batch, 3, 224, 224, device=dist.device())
    target = ft.randint(1000, (batch,), device=dist.device())

    def step() -> None:
        optimizer.zero_grad()
        loss = ft.nn.functional.cross_entropy(model(x), target)
        loss.backward()
        optimizer.step()
        loss.item()  # waits for a GPU

    return step


def seconds(work: Callable[[], None]) -> list[float]:
    """The time that each rank takes, from a common start."""
    dist.barrier()
    start = time.perf_counter()
    work()
    return dist.all_gather(time.perf_counter() - start)


def exchange_seconds(model: dist.DataParallel) -> float:
    """What averaging adds to a backward pass that has next to nothing else to do."""

    def backward() -> None:
        ft.stack([parameter.sum() for parameter in model.parameters()]).sum().backward()

    with model.no_sync():
        without = min(max(seconds(backward)) for _ in range(5))
    return min(max(seconds(backward)) for _ in range(5)) - without


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--batch", type=int, default=16, help="images for each rank")
    options.add_argument("--threads", type=int, default=1, help="for each rank")
    options.add_argument("--turns", type=int, default=5)
    args = options.parse_args()
    ft.set_num_threads(args.threads)
    dist.init()
    rank, ranks = dist.rank(), dist.world_size()
    ft.manual_seed(rank)

    model = networks.resnet18(ft).to(dist.device())
    apart = training_step(networks.resnet18(ft).to(dist.device()), args.batch)
    together = training_step(parallel := dist.DataParallel(model), args.batch)
    together()
    usual = seconds(apart)[0]

    def alone() -> None:
        time.sleep(usual) if rank else apart()

    turns = [
        (seconds(alone)[0], max(seconds(apart)), max(seconds(together))) for _ in range(args.turns)
    ]
    exchange = exchange_seconds(parallel)
    if rank == 0:
        megabytes = sum(4 * parameter.numel() for parameter in model.parameters()) / 1e6
        print(f"{megabytes:.1f} MB of gradients a step, averaged in {exchange * 1e3:.0f} ms")
        rows = ("one rank", 1), (f"{ranks} ranks, no messages", ranks), ("DataParallel", ranks)
        for column, (name, working) in enumerate(rows):
            step = statistics.median(turn[column] for turn in turns)
            ratio = statistics.median(working * turn[0] / turn[column] for turn in turns)
            rate = working * args.batch / step
            print(f"{name:<24}{step * 1e3:7.0f} ms {rate:7.1f} images/s {ratio:6.2f}x")


if __name__ == "__main__":
    main()

"""What all ranks do together. In a job of one rank, each of these has nothing to do."""

import enum
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from faltung import _native
from faltung._core.tensor import Tensor
from faltung.distributed import _job
from faltung.distributed._buckets import Bucket, broadcast_all
from faltung.distributed._startup import world_size
from faltung.nn._arguments import checked_int, shape_of

T = TypeVar("T")


class ReduceOp(enum.Enum):
    """How `all_reduce` combines the ranks' values."""

    SUM = "sum"
    AVG = "avg"
    PRODUCT = "product"
    MIN = "min"
    MAX = "max"


_MPI_NAMES = {ReduceOp.AVG: "SUM", ReduceOp.PRODUCT: "PROD"}


def barrier() -> None:
    """Waits until every rank has got here."""
    if job := _job.with_others("barrier"):
        job.meet("barrier")


def all_gather(value: T) -> list[T]:
    """Every rank's `value`, in order. It may be anything that pickles; tensors come on the CPU."""
    job = _job.with_others("all_gather")
    return list(job.meet("all_gather", value).values()) if job else [value]


def all_reduce(tensor: Tensor, op: ReduceOp | str = ReduceOp.SUM) -> None:
    """Combines `tensor` over the ranks by `op`, in place and outside autograd."""
    op, described = ReduceOp(op), _describe("all_reduce", tensor)
    if tensor.dtype == _native.bool_ or (op is ReduceOp.AVG and not tensor.is_floating_point()):
        raise TypeError(f"all_reduce: cannot take the {op.value} of {tensor.dtype}; convert it")
    if job := _job.with_others("all_reduce"):
        job.meet(f"all_reduce ({op.value}) of {described}")
        bucket = Bucket([_native.detach(tensor)], None)
        ((values, slot),) = bucket.slots
        _native.copy_(slot, values)
        job.world.reduce_(bucket.flat, _MPI_NAMES.get(op, op.name))
        _native.copy_(values, slot / job.world.size if op is ReduceOp.AVG else slot)


def broadcast(tensor: Tensor, src: int = 0) -> None:
    """Overwrites `tensor` with that of rank `src`, outside autograd."""
    described = _describe("broadcast", tensor)
    if (src := checked_int("broadcast", "src", src, 0)) >= world_size():
        raise ValueError(f"broadcast: src is {src}, but the last rank is {world_size() - 1}")
    if job := _job.with_others("broadcast"):
        job.meet(f"broadcast (from {src}) of {described}")
        broadcast_all(job.world, [tensor], src)


def _describe(op: str, tensor: Tensor) -> str:
    shape = shape_of(op, tensor)
    return f"{tensor.dtype.name} {shape}"


def in_step(loader: Iterable[T]) -> Iterator[T]:
    """The batches of `loader`, for as many steps as the rank with the most batches takes.

    A rank that has run out gets its last batch again, which `DataParallel` gives no weight. So all
    ranks run the body of the loop equally often, optimiser and schedule included.
    """
    job = _job.with_others("in_step")
    if job is None:
        yield from loader
        return
    batches, nothing = iter(loader), object()
    latest: Any = nothing
    try:
        while True:
            batch = next(batches, nothing)
            job.idle = batch is nothing
            latest = latest if job.idle else batch
            answers = job.meet("in_step", (job.idle, latest is nothing)).values()
            idle, empty_handed = zip(*answers, strict=True)
            if all(idle):
                return
            if any(empty_handed):
                lender = idle.index(False)
                lent = job.world.gather(latest if job.world.rank == lender else None)[lender]
                latest = lent if latest is nothing else latest
            yield latest
    finally:
        job.idle = False

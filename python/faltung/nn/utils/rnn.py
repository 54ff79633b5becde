"""Batches of sequences of several lengths, padded or packed."""

from collections.abc import Iterable, Sequence

from faltung import _ops
from faltung._core.tensor import Tensor
from faltung.nn import functional as F
from faltung.nn._arguments import one_of, shape_of
from faltung.nn._packed import PackedSequence, in_given_order

__all__ = [
    "PackedSequence",
    "pack_padded_sequence",
    "pack_sequence",
    "pad_packed_sequence",
    "pad_sequence",
    "unpack_sequence",
    "unpad_sequence",
]


def pad_sequence(
    sequences: Iterable[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    """Stacks sequences of several lengths into one batch, padded to the longest.

    Args:
        sequences: tensors `(L, ...)` that differ only in `L`.
        batch_first: whether the batch is `(N, L, ...)` instead of `(L, N, ...)`.
        padding_value: what the padding holds.
        padding_side: `"right"` pads after each sequence, and `"left"` before it.
    """
    one_of("pad_sequence", "padding_side", padding_side, ("left", "right"))
    sequences = list(sequences)
    longest = max((len(sequence) for sequence in sequences), default=0)

    def padded(sequence: Tensor) -> Tensor:
        sides = [0, longest - len(sequence)][:: 1 if padding_side == "right" else -1]
        return F.pad(sequence, [0, 0] * (sequence.ndim - 1) + sides, value=padding_value)

    return _ops.stack([padded(sequence) for sequence in sequences], 0 if batch_first else 1)


def unpad_sequence(
    padded_sequences: Tensor, lengths: Tensor | Sequence[int], batch_first: bool = False
) -> list[Tensor]:
    """Cuts the batch `padded_sequences` back into sequences of these `lengths`.

    The batch is `(L, N, ...)`, or `(N, L, ...)` with `batch_first`.
    """
    sequences = padded_sequences.unbind(0 if batch_first else 1)
    counts = _ops.as_tensor(lengths).tolist()
    return [sequence[:count] for sequence, count in zip(sequences, counts, strict=True)]


def _places(counts: Tensor, batch: int) -> Tensor:
    """Where the packed rows lie among those of a padded `(L, N)` with the longest first."""
    return (_ops.arange(batch) < counts.unsqueeze(1)).flatten().nonzero().flatten()


def pack_padded_sequence(
    input: Tensor,
    lengths: Tensor | Sequence[int],
    batch_first: bool = False,
    enforce_sorted: bool = True,
) -> PackedSequence:
    """Packs a padded batch, so that a recurrent layer skips the padding.

    Args:
        input: the padded batch.
        lengths: the length of each sequence, at least 1.
        batch_first: whether the batch is `(N, L, ...)` instead of `(L, N, ...)`.
        enforce_sorted: whether the sequences must come longest first. With False they are sorted
            here, and unpacking restores their order.
    """
    op, sizes = "pack_padded_sequence", _ops.as_tensor(lengths).long().cpu()
    if len(shape_of(op, input)) < 2:
        raise ValueError(f"{op}: expected a batch of sequences, but got shape {input._shape}")
    padded = input.transpose(0, 1) if batch_first else input
    steps, batch = padded._shape[:2]
    if sizes._shape != (batch,) or not batch or ((sizes < 1) | (sizes > steps)).any():
        raise ValueError(f"{op}: expected {batch} lengths from 1 to {steps}, not {sizes.tolist()}")
    order = None
    if not enforce_sorted:
        order = sizes.argsort(descending=True).to(input.device)
        padded = padded.index_select(1, order)
    elif (sizes[1:] > sizes[:-1]).any():
        raise ValueError(
            f"{op}: the lengths must not rise; sort them, or pass enforce_sorted=False"
        )
    counts = (_ops.arange(int(sizes.max())).unsqueeze(1) < sizes).sum(1)
    data = padded.flatten(0, 1).index_select(0, _places(counts, batch).to(input.device))
    return PackedSequence(data, counts, order, None if order is None else order.argsort())


def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The reverse of `pack_padded_sequence`.

    Args:
        sequence: the packed batch.
        batch_first: whether the batch is `(N, L, ...)` instead of `(L, N, ...)`.
        padding_value: what the padding holds.
        total_length: the length to pad to. It defaults to that of the longest sequence.

    Returns:
        The padded batch, and the length of each sequence.
    """
    data, counts = sequence[:2]
    steps, batch = len(counts) if total_length is None else total_length, int(counts[0])
    if steps < len(counts):
        raise ValueError(
            f"pad_packed_sequence: total_length={total_length} is less than the longest sequence, "
            f"which has {len(counts)} steps"
        )
    padded = data.new_full((steps * batch, *data.shape[1:]), padding_value)
    padded[_places(counts, batch).to(data.device)] = data
    padded = in_given_order(padded.unflatten(0, (steps, batch)), 1, sequence)
    lengths = (_ops.arange(batch) < counts.unsqueeze(1)).sum(0).to(data.device)
    lengths = in_given_order(lengths, 0, sequence).cpu()
    return padded.transpose(0, 1) if batch_first else padded, lengths


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    """Packs `sequences`, each `(L, ...)`. With `enforce_sorted` they must come longest first."""
    lengths = [len(sequence) for sequence in sequences]
    return pack_padded_sequence(pad_sequence(sequences), lengths, enforce_sorted=enforce_sorted)


def unpack_sequence(packed_sequences: PackedSequence) -> list[Tensor]:
    """The reverse of `pack_sequence`."""
    return unpad_sequence(*pad_packed_sequence(packed_sequences))

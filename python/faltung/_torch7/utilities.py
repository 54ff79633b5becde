"""The small methods of Torch7's and dpnn's `Module`."""

import math
import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar, Self

from faltung import _native
from faltung._core.grad_mode import no_grad
from faltung._core.nests import map_tensors
from faltung._core.tensor import Tensor
from faltung._core.types import get_default_dtype
from faltung._torch7.protocol import preserving_state
from faltung.nn._arguments import shape_of
from faltung.nn._module.nested import own_parameters, reachable
from faltung.nn._module.tree import Tree


class Utilities(Tree):
    _names_may_be_shadowed = True
    # Whether `reset(stdv)` draws the layer's own parameters with that deviation.
    _takes_stdv: ClassVar[bool] = False
    _added_batch = False

    def evaluate(self) -> Self:
        """Torch7's name for `eval`."""
        return self.eval()

    def reset(self, stdv: float | None = None) -> Self:
        """Draws new parameters in place, throughout the tree.

        Convolutions and dense layers draw weight and bias uniformly: with the standard deviation
        `stdv`, or by default within `1 / sqrt(fan_in)` of zero.
        """
        if stdv is not None and not 0 <= stdv < math.inf:
            raise ValueError(f"reset: stdv must be finite and not negative, but got {stdv}")
        if stdv is not None and self._takes_stdv:
            bound = math.sqrt(3) * stdv
            for parameter in own_parameters(self):
                _native.uniform_(_native.detach(parameter), -bound, bound, None)
        elif hasattr(self, "reset_parameters"):
            self.reset_parameters()
        for child in self.children():
            # Through the class, since a child may have a layer called `reset`.
            type(child).reset(child, *(() if stdv is None else (stdv,)))
        return self

    def reinforce(self, reward: Tensor) -> None:
        """Hands a reward `(N,)` to the `Reinforce*` modules of the tree, for their gradients."""
        for child in self.children():
            child.reinforce(reward)

    def outside(self, insize: int | Sequence[Any]) -> Any:
        """The shape of the output for an input of shape `insize`, or for a list of such inputs.

        The module runs in evaluation mode, and is left as it was.
        """
        first = next(self.parameters(), next(self.buffers(), None))
        floats = (b.dtype for b in self.buffers() if b.dtype.is_floating_point)
        dtype = self.extrapolate_type() or next(floats, get_default_dtype())

        def example(size: Any) -> Any:
            if not isinstance(size, Sequence):
                size = [operator.index(size)]
            if size and isinstance(size[0], list | tuple):
                return list(map(example, size))
            return _native.full(size, 1, dtype, None if first is None else first.device)

        with no_grad(), preserving_state(self):
            for module in reachable(self):
                module.training = False
            return map_tensors(lambda output: output.shape, self(example(insize)))  # type: ignore[operator]

    def accept(self, visitor: Any) -> Any:
        """Returns `visitor.visit(self)`."""
        return visitor.visit(self)

    def check_parameters(self) -> None:
        """Raises `FloatingPointError` for the first parameter that holds a NaN or an infinity."""
        for name, parameter in self.named_parameters():
            if not _native.detach(parameter).isfinite().all():
                raise FloatingPointError(f"check_parameters: '{name}' holds a NaN or an infinity")

    def extrapolate_type(self) -> _native.dtype | None:
        """The dtype that most parameters have, the first on a tie, or None if there are none."""
        counts = Counter(parameter.dtype for parameter in self.parameters())
        return max(counts, key=counts.__getitem__, default=None)

    def contiguous_input(self, input: Tensor, backward: bool = False) -> Tensor:
        """`input` itself if it is contiguous, and else such a copy. `backward` has no effect."""
        return _native.contiguous(input, False)

    def to_batch(self, input: Tensor, n_dim: int, batch_dim: int = 0) -> Tensor:
        """Makes a batch of one out of an input of `n_dim` dimensions, by adding `batch_dim`.

        Any other input stays as it is. `from_batch` remembers which was the case.
        """
        is_single = len(shape_of("to_batch", input)) == n_dim
        batch = _native.unsqueeze(input, batch_dim) if is_single else input
        self._added_batch = batch is not input
        return batch

    def from_batch(self, output: Tensor, batch_dim: int = 0) -> Tensor:
        """Removes `batch_dim` from `output`, if the latest `to_batch` added it."""
        if not self._added_batch:
            return output
        if output.size(batch_dim) != 1:
            raise ValueError(
                f"from_batch: dim {batch_dim} must have size 1, but the shape is {output._shape}"
            )
        return _native.squeeze(output, [batch_dim])

"""A `weight` that is divided by its largest singular value whenever it is read.

PyTorch has two spellings, which differ in where the tensors live, and in which of the two singular
vectors a step of the power iteration moves first.
"""

from faltung._core.grad_mode import no_grad
from faltung._core.tensor import Tensor
from faltung.nn._module.tree import Tree

# The plain weight, and the left and right singular vectors.
FLAT_NAMES = ("weight_orig", "weight_u", "weight_v")
NESTED_NAMES = tuple(f"parametrizations.weight.{name}" for name in ("original", "0._u", "0._v"))


def is_nested(module: Tree) -> bool:
    return FLAT_NAMES[0] not in module._parameter_names


def names_in(module: Tree) -> tuple[str, ...]:
    return NESTED_NAMES if is_nested(module) else FLAT_NAMES


def unit(vector: Tensor, eps: float) -> Tensor:
    return vector / vector.norm().clamp(min=eps)


def normalized(module: Tree, iterations: int, dim: int, eps: float) -> Tensor:
    """The weight, after so many steps of the power iteration."""
    names = names_in(module)
    weight, (u, v) = module.get_parameter(names[0]), map(module.get_buffer, names[1:])
    matrix = weight.movedim(dim, 0).reshape(len(u), len(v))
    moves = [(v, matrix.T, u), (u, matrix, v)][:: -1 if is_nested(module) else 1]
    with no_grad():
        for moved, factor, other in moves * iterations:
            moved.copy_(unit((factor * other).sum(1), eps))
    # Copies, since a second forward pass may come before this one's backward pass.
    return weight / ((matrix * v.clone()).sum(1) * u.clone()).sum()

"""Torch7's parameter update, and dpnn's momentum, weight decay, clipping and max-norm.

dpnn's methods descend through the tree. A module's attribute with the name of an argument replaces
that argument from there down, unless it is None. Whatever is shared is handled at its first visit.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import Any, ClassVar

from faltung import _native
from faltung._core.memory import identity
from faltung._core.tensor import Tensor
from faltung._ops.factories import zeros_like
from faltung._torch7.protocol import descend
from faltung.nn._module.nested import own_parameters, tree_of
from faltung.nn._module.tree import Tree
from faltung.nn.parameter import Parameter

SparseParameters = tuple[list[Tensor], list[Tensor | None], list[float] | None]
# Quicker than `.grad`, which takes care to give the same object each time.
_RAW_GRAD = attrgetter("_grad")
_MUL = _native.Pointwise("mul")


class _Visits(set[object]):
    def first(self, *tensors: Tensor) -> bool:
        """True the first time that it sees this memory."""
        count = len(self)
        self.add(tuple(map(identity, tensors)))
        return len(self) > count


def _setting(module: Tree, name: str, inherited: Any) -> Any:
    own = getattr(module, name, None)
    return inherited if own is None else own


def _children(module: Tree) -> list[Any]:
    return [child for _, child in module._present("_child_names")]


def _with_gradients(module: Tree) -> Iterator[tuple[str, Tensor, Tensor]]:
    """The direct parameters that are being trained: name, value and gradient."""
    for name, parameter in module._present("_parameter_names"):
        if parameter.requires_grad and (grad := parameter._grad) is not None:
            yield name, parameter, _native.detach(grad)


def _norm(grads: Iterable[Tensor]) -> float:
    norms = [_native.l2_norm(grad, None, False) for grad in grads]
    return math.hypot(*(norm.item() for norm in norms))


class Training(Tree):
    """The usual order is `zero_grad_parameters`, forward, backward, `grad_param_clip`,
    `update_grad_parameters`, `weight_decay`, `update_parameters` and `max_param_norm`.
    """

    _names_may_be_shadowed = True
    # The dimensions of a weight that count outputs and inputs.
    max_norm_dims: ClassVar[tuple[int, int]] = (0, -1)

    def parameters_and_grads(self) -> tuple[list[Parameter], list[Tensor | None]]:
        """The parameters and their gradients as two lists, as Torch7's `parameters` gives them."""
        parameters = list(self.parameters())
        return parameters, [parameter.grad for parameter in parameters]

    def sparse_parameters(self) -> SparseParameters:
        """What `update_parameters` and `zero_grad_parameters` work on: values, gradients, scales.

        Override it to scale the learning rate of each parameter, or to give views of only the rows
        that were used. Scales of None mean 1. The answers of children are included.
        """
        rows = _Rows(self, asks_root=False, gradient=attrgetter("grad"))
        values, grads, scales = ([row[column] for row in rows.values()] for column in range(3))
        return values, grads, scales if rows.has_scales else None

    def zero_grad_parameters(self) -> None:
        """Zeroes the gradients in place, and allocates those that are missing."""
        for parameter in own_parameters(*tree_of(self)):
            if parameter._grad is None and parameter.requires_grad:
                parameter._grad = zeros_like(parameter)
        for _, grad, _ in _Rows(self, asks_root=True).values():
            if grad is not None:
                _native.copy_(_native.detach(grad), 0)

    def update_parameters(self, lr: float) -> None:
        """Subtracts `lr` times its gradient from each parameter. The gradients stay as they are."""
        visits = _Visits()
        by_scale: dict[float, list[tuple[Tensor, Tensor]]] = {}
        for value, grad, scale in _Rows(self, asks_root=True).values():
            frozen = not value.requires_grad and isinstance(value, Parameter)
            if grad is not None and not frozen and visits.first(value, grad):
                by_scale.setdefault(scale, []).append((value, grad))
        for scale, pairs in by_scale.items():
            descend(pairs, lr * scale)

    def weight_decay(self, wd_factor: float | None = None, wd_min_dim: int = 2) -> None:
        """Adds `wd_factor` times each parameter of `wd_min_dim` or more dims to its gradient."""
        _decay(self, wd_factor, wd_min_dim, _Visits())

    def update_grad_parameters(
        self,
        mom_factor: float | None = None,
        mom_damp: float | None = None,
        mom_nesterov: bool = False,
    ) -> None:
        """Replaces each gradient `g` by its momentum `m = mom_factor * m + (1 - mom_damp) * g`.

        `m` starts as `g`, and `mom_damp` defaults to `mom_factor`. With `mom_nesterov` the gradient
        becomes `g + mom_factor * m`.
        """
        _add_momentum(self, mom_factor, mom_damp, mom_nesterov, _Visits())

    def momentum_grad_parameters(self) -> list[Tensor]:
        """The momentum of each parameter. One that is missing starts as the gradient, or as 0."""
        by_gradient: dict[object, Tensor] = {}
        buffers: dict[int, Tensor] = {}
        for module in self.modules():
            for name, parameter in module._present("_parameter_names"):
                grad = parameter._grad
                key = id(parameter) if grad is None else identity(grad)
                if key not in by_gradient:
                    start = zeros_like(parameter) if grad is None else _native.detach(grad)
                    by_gradient[key] = _momentum(module, name, start)
                buffers.setdefault(id(parameter), by_gradient[key])
        return list(buffers.values())

    def grad_param_clip(
        self, cutoff_norm: float | None = None, module_local: bool = False
    ) -> float:
        """Scales the gradients down to an L2 norm of `cutoff_norm`, and returns the norm before.

        With `module_local`, each module's own parameters are clipped as a group of their own.
        """
        return _clip(self, cutoff_norm, module_local, _Visits())

    def max_param_norm(
        self, max_out_norm: float | None = None, max_in_norm: float | None = None
    ) -> None:
        """Limits the L2 norm of each output's weights to `max_out_norm`.

        Then it limits that of each input's weights to `max_in_norm`. `max_norm_dims` says which
        dimensions count outputs and inputs. Parameters of one dimension are spared.
        """
        _limit_norms(self, max_out_norm, max_in_norm, _Visits())


class _Rows(dict[int, tuple[Any, Any, Any]]):
    """The value, gradient and scale of each parameter in a tree, by the value's `id`.

    It asks only the modules that override `sparse_parameters`, since this runs twice per step.
    """

    def __init__(
        self, root: Training, asks_root: bool, gradient: Callable[[Tensor], Any] = _RAW_GRAD
    ) -> None:
        self.has_scales, self._gradient = False, gradient
        self._add(root, asks_root)

    def _add(self, module: Training, asks: bool) -> None:
        method = module.sparse_parameters
        if asks and getattr(method, "__func__", None) is not Training.sparse_parameters:
            values, grads, scales = method()
            self.has_scales |= scales is not None
            for row in zip(values, grads, scales or [1] * len(values), strict=True):
                self.setdefault(id(row[0]), row)
            return
        attributes = module.__dict__
        for name in module._parameter_names:
            if (value := attributes[name]) is not None and id(value) not in self:
                self[id(value)] = value, self._gradient(value), 1
        for name in module._child_names:
            if attributes[name] is not None:
                self._add(attributes[name], True)


def _decay(module: Tree, factor: float | None, min_dim: int, visits: _Visits) -> None:
    factor, min_dim = _setting(module, "wd_factor", factor), _setting(module, "wd_min_dim", min_dim)
    if factor is not None:
        if factor <= 0:
            return
        for _, value, grad in _with_gradients(module):
            if visits.first(value, grad) and value.ndim >= min_dim:
                # Assigning to `data` may have left the gradient in another dtype.
                alike = _native.to(_native.detach(value), grad.dtype, grad.device)
                descend([(grad, alike)], -factor)
    for child in _children(module):
        _decay(child, factor, min_dim, visits)


def _momentum(module: Tree, name: str, grad: Tensor) -> Tensor:
    """The buffer of a direct parameter, which follows the parameter to other dtypes and devices."""
    buffers: dict[str, Tensor] = vars(module).setdefault("mom_grad_params", {})
    if name not in buffers or buffers[name]._shape != grad._shape:
        buffers[name] = _native.clone(grad)
    buffers[name] = _native.to(buffers[name], grad.dtype, grad.device)
    return buffers[name]


def _add_momentum(
    module: Tree, factor: float | None, damp: float | None, nesterov: bool, visits: _Visits
) -> None:
    factor, damp = _setting(module, "mom_factor", factor), _setting(module, "mom_damp", damp)
    nesterov = _setting(module, "mom_nesterov", nesterov)
    if factor is not None:
        if factor <= 0:
            return
        damp = factor if damp is None else damp
        for name, _, grad in _with_gradients(module):
            if visits.first(grad):
                momentum = _momentum(module, name, grad)
                _MUL.update(momentum, factor)
                descend([(momentum, grad)], damp - 1)
                if nesterov:
                    descend([(grad, momentum)], -factor)
                else:
                    _native.copy_(grad, momentum)
    for child in _children(module):
        _add_momentum(child, factor, damp, nesterov, visits)


def _clip(module: Tree, cutoff: float | None, local: bool, visits: _Visits) -> float:
    """Returns the norm of the gradients that it is the first to visit."""
    cutoff, local = _setting(module, "cutoff_norm", cutoff), _setting(module, "module_local", local)
    descends = cutoff is None or (local and cutoff > 0)
    owners: Iterable[Tree] = [module] if descends else tree_of(module)
    group = [grad for m in owners for _, _, grad in _with_gradients(m) if visits.first(grad)]
    norm = _norm(group)
    if cutoff is not None and 0 < cutoff < norm:
        for grad in group:
            _MUL.update(grad, cutoff / norm)
    below = [_clip(child, cutoff, local, visits) for child in _children(module) if descends]
    return math.hypot(norm, *below)


def _limit_norms(
    module: Training, out_limit: float | None, in_limit: float | None, visits: _Visits
) -> None:
    out_limit = _setting(module, "max_out_norm", out_limit)
    in_limit = _setting(module, "max_in_norm", in_limit)
    if out_limit is not None or in_limit is not None:
        for parameter in own_parameters(module):
            if parameter.ndim >= 2 and parameter.requires_grad and visits.first(parameter):
                for dim, limit in zip(module.max_norm_dims, (out_limit, in_limit), strict=True):
                    if limit is not None and limit > 0:
                        _renorm(_native.detach(parameter), dim % parameter.ndim, limit)
    for child in _children(module):
        _limit_norms(child, out_limit, in_limit, visits)


def _renorm(values: Tensor, dim: int, limit: float) -> None:
    norms = _native.l2_norm(values, [other for other in range(values.ndim) if other != dim], True)
    _MUL.update(values, (limit / (norms + 1e-7)).where(norms > limit, 1))

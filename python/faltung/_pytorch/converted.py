"""The module that a PyTorch model becomes. docs/internals/file-formats.md says what it saves."""

from typing import Any, Self, TypedDict

from faltung import _native
from faltung._core.nests import fold
from faltung._core.tensor import Tensor
from faltung._core.types import CPU
from faltung._pytorch.part import Part, member_at
from faltung._pytorch.traces import Trace, TraceRunner


class Recording(TypedDict):
    """What `forward` does while the modules that it asks are in these `modes`."""

    modes: dict[str, bool]
    # Or why it could not be converted.
    trace: Trace | str


class Program(TypedDict):
    """Plain data, which `faltung.save` writes as it is."""

    # By name, each argument of `forward` as `form_of` gives it.
    arguments: dict[str, Any]
    recordings: list[Recording]
    # For `eval()` and for `train()`, the modules that the model leaves in the other mode.
    contrary: list[list[str]]


def form_of(value: Any) -> Any:
    """An argument with the number of dimensions in the place of each tensor."""

    def join(container: Any, items: list[Any]) -> Any:
        return dict(zip(container, items, strict=True)) if isinstance(container, dict) else items

    def other(item: Any) -> Any:
        is_foreign = hasattr(item, "__dlpack__")
        return f"<{type(item).__module__}.{type(item).__name__}>" if is_foreign else item

    return fold(value, lambda tensor: f"<{tensor.ndim}-D faltung.Tensor>", other, join)


def _in_order(form: Any, value: Any) -> list[Tensor]:
    """The tensors of `value`. A dict may list its keys in another order than the example's did."""
    if isinstance(form, dict | list):
        keys = form if isinstance(form, dict) else range(len(form))
        return [tensor for key in keys for tensor in _in_order(form[key], value[key])]
    return [value] if isinstance(value, Tensor) else []


class Converted(Part):
    """A model from `faltung.from_torch`."""

    _program: Program

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_runners"}

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for path in self._program["contrary"][mode]:
            member_at(self, path).training = not mode
        return self

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        inputs = self._inputs(args, kwargs)
        device: _native.device = inputs[0].device if inputs else CPU
        return self._runner()([self, device, *inputs])

    def _inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        forms = self._program["arguments"]
        given = dict(zip(forms, args, strict=False)) | kwargs
        if len(given) < len(args) + len(kwargs) or given.keys() != forms.keys():
            raise TypeError(
                f"the model takes the arguments {list(forms)}, but got {len(args)} by position "
                f"and {list(kwargs)} by name"
            )
        for name, form in forms.items():
            if (found := form_of(given[name])) != form:
                raise ValueError(
                    f"the model was converted for {name}={form}, but got {found!s:.200}"
                )
        return _in_order(forms, given)

    def _runner(self) -> TraceRunner:
        runners: dict[int, TraceRunner] = vars(self).setdefault("_runners", {})
        for number, recording in enumerate(self._program["recordings"]):
            if all(
                member_at(self, path).training is mode for path, mode in recording["modes"].items()
            ):
                if isinstance(recording["trace"], str):
                    raise NotImplementedError(recording["trace"])
                if number not in runners:
                    runners[number] = TraceRunner(recording["trace"])
                return runners[number]
        asked = {path for recording in self._program["recordings"] for path in recording["modes"]}
        others = sorted(
            path for path in asked if member_at(self, path).training is not self.training
        )
        raise NotImplementedError(
            f"the model was not converted with only {others[:5]} in "
            f"{'eval' if self.training else 'training'} mode; set those modes before from_torch"
        )

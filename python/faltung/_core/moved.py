"""Keeps the earlier paths of private modules importable, because pickles name them."""

from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

_TO_CORE = "autocast copying grad_mode printing runtime tensor typed_tensors types"
_TO_TORCH7 = "protocol serial sharing training utilities"
_MOVED = {
    **{f"faltung._{name}": f"faltung._core.{name}" for name in _TO_CORE.split()},
    **{f"faltung._deploy{n}": f"faltung._capture{n}" for n in ("", ".frozen", ".streaming")},
    **{f"faltung.nn._module.{n}": f"faltung._torch7.{n}" for n in _TO_TORCH7.split()},
}


class Finder:
    """The last entry of `sys.meta_path`. It makes a module that forwards to the present one."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = import_module(_MOVED[module.__name__]).__getattribute__

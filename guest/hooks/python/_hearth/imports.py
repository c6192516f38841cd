"""Calls a function right after the program has imported a module."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# The modules whose patches have failed. The program goes on, and counts as one that cannot be reseeded.
failures: list[str] = []

_patches: dict[str, list[Callable[[Any], None]]] = {}
# Another import hook may ask all finders in turn, and so come back to this one.
_being_found: set[str] = set()


def after_import(name: str, patch: Callable[[Any], None]) -> None:
    if not _patches:
        sys.meta_path.insert(0, _Finder())
    _patches.setdefault(name, []).append(patch)
    # A `.pth` file runs before the hook, and may have imported the module already.
    if name in sys.modules:
        _apply(patch, name)


def _apply(patch: Callable[[Any], None], name: str) -> None:
    try:
        patch(sys.modules[name])
    except Exception as error:
        failures.append(f"{name} ({error!r})")


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _patches or name in _being_found:
            return None
        _being_found.add(name)
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            _being_found.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for a module's loader until the module is run."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        for patch in _patches[self._spec.name]:
            _apply(patch, self._spec.name)

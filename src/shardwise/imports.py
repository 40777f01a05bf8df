"""Patching a library when the program imports it.

Importing it earlier would cost seconds where it is not used, and would make it read its environment variables before
the program has set them. Every `import torch` loads this file, so it uses only light parts of the standard library.
"""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Patch = Callable[[ModuleType], None]


def when_imported(name: str, patch: Patch) -> None:
    """Call `patch` with the module, now or once it has been imported. A module has one patch."""
    if name in sys.modules:
        patch(sys.modules[name])
        return
    _finder.patches[name] = patch
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


class _Finder:
    """Finds nothing itself. It asks the other finders, and wraps the loader that they give."""

    def __init__(self) -> None:
        self.patches: dict[str, Patch] = {}
        self._asking: set[str] = set()  # Another hook may ask all the others in turn, as this one does.

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.patches or name in self._asking:
            return None
        self._asking.add(name)
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._asking.remove(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _PatchingLoader(spec.loader, self.patches[name])  # type: ignore[assignment]
        return spec


class _PatchingLoader:
    def __init__(self, inner: Any, patch: Patch) -> None:
        self._inner, self._patch = inner, patch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._inner
        self._inner.exec_module(module)
        self._patch(module)


_finder = _Finder()

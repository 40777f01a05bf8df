"""Makes `strategy="shardwise"` known to Lightning in a program that never imports Shardwise.

Lightning's only entry points are for callbacks, and it reads them after it has refused an unknown strategy. So ours is
one of torch's, which `import torch` calls, and whose exceptions would fail that import. Every program pays for that. So
this imports only the standard library, raises nothing, and does nothing where Lightning is not installed.
"""

import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

_REGISTRIES = {
    "lightning.pytorch.strategies": ("StrategyRegistry", "ShardwiseStrategy"),
    "lightning.fabric.strategies": ("STRATEGY_REGISTRY", "ShardwiseFabricStrategy"),
}


def install() -> None:
    """Register with each of Lightning's registries, now or as soon as it exists."""
    with suppress(Exception):
        for name in _REGISTRIES.keys() & sys.modules.keys():
            _register(sys.modules[name])
        if find_spec("lightning") and not any(isinstance(finder, _Watcher) for finder in sys.meta_path):
            sys.meta_path.insert(0, _Watcher())


def _register(module: ModuleType) -> None:
    """A Lightning whose registry is not as expected must still import. It then says that the name is unknown."""
    with suppress(Exception):
        attribute, class_name = _REGISTRIES[module.__name__]
        registry = getattr(module, attribute)
        if "shardwise" not in registry:
            registry.register("shardwise", partial(_make, class_name), description="Sharded training with Shardwise")


def _make(class_name: str) -> Any:
    return getattr(import_module("shardwise.lightning"), class_name)()


class _Watcher:
    """An import hook that finds nothing itself, and acts only on the two modules that hold the registries."""

    def __init__(self) -> None:
        self._asking: set[str] = set()  # Another hook may ask all the others in turn, as this one does.

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _REGISTRIES or name in self._asking:
            return None
        self._asking.add(name)
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._asking.remove(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _RegisteringLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _RegisteringLoader:
    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._inner
        self._inner.exec_module(module)
        _register(module)

"""Makes `strategy="shardwise"` known to Lightning in a program that never imports Shardwise.

Lightning's only entry points are for callbacks, and it reads them after it has refused an unknown strategy. So ours is
one of torch's, which `import torch` calls. Every program pays for that, so this imports neither torch nor Lightning.
"""

import sys
from collections.abc import Sequence
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import shardwise.lightning

_REGISTRIES = {
    "lightning.pytorch.strategies": ("StrategyRegistry", "ShardwiseStrategy"),
    "lightning.fabric.strategies": ("STRATEGY_REGISTRY", "ShardwiseFabricStrategy"),
}


def install() -> None:
    """Register with each of Lightning's registries, now or as soon as it exists."""
    for name in _REGISTRIES.keys() & sys.modules.keys():
        _register(sys.modules[name])
    if not any(isinstance(finder, _Watcher) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Watcher())


def _register(module: ModuleType) -> None:
    attribute, class_name = _REGISTRIES[module.__name__]
    registry = getattr(module, attribute, None)
    if registry is not None and "shardwise" not in registry:
        registry.register("shardwise", partial(_make, class_name), description="Sharded training with Shardwise")


def _make(class_name: str) -> Any:
    return getattr(shardwise.lightning, class_name)()


class _Watcher:
    """An import hook that finds nothing itself, and acts only on the two modules that hold the registries."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _REGISTRIES:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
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

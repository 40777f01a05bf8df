"""Makes `strategy="shardwise"` known to Lightning in a program that never imports Shardwise.

Lightning's only entry points are for callbacks, and it reads them after it has refused an unknown strategy. So ours is
one of torch's, which `import torch` calls, and whose exceptions would fail that import. Every program pays for that. So
this needs only the standard library, raises nothing, and does nothing where Lightning is not installed.
"""

from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from shardwise.imports import when_imported

_REGISTRIES = {
    "lightning.pytorch.strategies": ("StrategyRegistry", "ShardwiseStrategy"),
    "lightning.fabric.strategies": ("STRATEGY_REGISTRY", "ShardwiseFabricStrategy"),
}


def install() -> None:
    """Register with each of Lightning's registries, now or as soon as it exists."""
    with suppress(Exception):
        if find_spec("lightning"):
            for name in _REGISTRIES:
                when_imported(name, _register)


def _register(module: ModuleType) -> None:
    """A Lightning whose registry is not as expected must still import. It then says that the name is unknown."""
    with suppress(Exception):
        attribute, class_name = _REGISTRIES[module.__name__]
        registry = getattr(module, attribute)
        if "shardwise" not in registry:
            registry.register("shardwise", partial(_make, class_name), description="Sharded training with Shardwise")


def _make(class_name: str) -> Any:
    return getattr(import_module("shardwise.lightning"), class_name)()

"""Shardwise as a strategy of Lightning's Trainer and Fabric. docs/lightning.md is the guide.

Names load on first use: `import torch` imports this package, for `registration`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardwise.errors import require_extra

if TYPE_CHECKING:
    from shardwise.lightning.checkpoint_io import ShardwiseCheckpointIO
    from shardwise.lightning.fabric import ShardwiseFabricStrategy
    from shardwise.lightning.sampler import DataSampler
    from shardwise.lightning.trainer import ShardwiseStrategy

__all__ = ["DataSampler", "ShardwiseCheckpointIO", "ShardwiseFabricStrategy", "ShardwiseStrategy"]
_MODULES = dict(zip(__all__, ("sampler", "checkpoint_io", "fabric", "trainer"), strict=True))


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'shardwise.lightning' has no attribute {name!r}")
    require_extra("lightning", "lightning")
    return getattr(import_module(f"shardwise.lightning.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

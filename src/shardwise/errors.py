"""The errors that Shardwise raises."""

from importlib.util import find_spec


class ShardwiseError(RuntimeError):
    """The root of our errors. The message names the cause and the cure."""


class CheckpointError(ShardwiseError):
    """Anything wrong with a checkpoint or an export."""


class EchoedError(ShardwiseError):
    """Another rank has failed. The message is that rank's."""


def require_extra(extra: str, *modules: str) -> None:
    """Raise, with the command that mends it, unless all of `modules` are installed."""
    missing = [module for module in modules if find_spec(module) is None]
    if missing:
        raise ShardwiseError(f"This needs {', '.join(missing)}. Run: pip install 'shardwise[{extra}]'")

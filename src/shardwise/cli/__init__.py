"""The `shardwise` command: arguments and output only."""

from shardwise.cli.entry import main

__all__ = ["main"]

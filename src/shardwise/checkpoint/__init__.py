"""Save, load and export. docs/checkpoints.md is the guide, and `formats` says what a format has to provide."""

from shardwise.checkpoint.exporting import export
from shardwise.checkpoint.loading import Loaded, load
from shardwise.checkpoint.rolling import Checkpoints, Resumed
from shardwise.checkpoint.saving import save

__all__ = ["Checkpoints", "Loaded", "Resumed", "export", "load", "save"]

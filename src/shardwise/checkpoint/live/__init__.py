"""Saving and loading the models, optimizers and other objects of a running job."""

from shardwise.checkpoint.live.background import SaveFuture, finish_earlier_saves
from shardwise.checkpoint.live.full_state import state_dicts
from shardwise.checkpoint.live.ignored import require_equal_ignored
from shardwise.checkpoint.live.loading import load_with, open_folder
from shardwise.checkpoint.live.saving import save_statefuls
from shardwise.checkpoint.live.statefuls import Models, Optimizers, Stateful, Statefuls

__all__ = [
    "Models",
    "Optimizers",
    "SaveFuture",
    "Stateful",
    "Statefuls",
    "finish_earlier_saves",
    "load_with",
    "open_folder",
    "require_equal_ignored",
    "save_statefuls",
    "state_dicts",
]

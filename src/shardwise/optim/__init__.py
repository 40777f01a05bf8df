"""Optimizers."""

from shardwise.optim.adamw import AdamW

__all__ = ["AdamW"]

"""Handing a sharded model's weights to an inference engine, and generating with it. docs/rollout.md is the guide."""

from shardwise.rollout.protocol import Completion, Engine, Sampling
from shardwise.rollout.rollout import Rollout

__all__ = ["Completion", "Engine", "Rollout", "Sampling"]

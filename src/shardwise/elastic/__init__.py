"""Losing a rank and carrying on. docs/recovery.md is the guide, and `job` has the protocol."""

from shardwise.elastic.job import Elastic
from shardwise.elastic.step import Change, Result, Step

__all__ = ["Change", "Elastic", "Result", "Step"]

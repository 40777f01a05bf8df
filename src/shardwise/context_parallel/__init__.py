"""Splitting each sequence over a group of ranks. docs/architecture.md says how the parts fit together."""

from shardwise.context_parallel import split_rules  # noqa: F401 (It registers them.)
from shardwise.context_parallel.models import split_models, why_unsplittable
from shardwise.context_parallel.probe import find_mixing
from shardwise.context_parallel.randomness import common_randomness
from shardwise.context_parallel.split_model import Interceptor, Run, SplitModel
from shardwise.context_parallel.split_tensor import SplitTensor, sum_over, whole_for
from shardwise.context_parallel.ulysses import largest_share

__all__ = [
    "Interceptor",
    "Run",
    "SplitModel",
    "SplitTensor",
    "common_randomness",
    "find_mixing",
    "largest_share",
    "split_models",
    "sum_over",
    "whole_for",
    "why_unsplittable",
]

"""Splitting each sequence over a group of ranks. docs/architecture.md says how the parts fit together."""

from shardwise.context_parallel import split_rules  # noqa: F401 (It registers them.)
from shardwise.context_parallel.exchange import all_reduce, even_bounds, gather, reduce_scatter
from shardwise.context_parallel.models import split_models, why_unsplittable
from shardwise.context_parallel.probe import evaluating, find_mixing, is_close, is_probing, label, unnoticed
from shardwise.context_parallel.randomness import common_randomness, own_randomness
from shardwise.context_parallel.split_model import (
    Interceptor,
    Run,
    SplitModel,
    map_tensors,
    with_whole_gradients,
    with_whole_tensors,
)
from shardwise.context_parallel.split_tensor import Cut, SplitTensor, sum_over, whole_for
from shardwise.context_parallel.ulysses import largest_share

__all__ = [
    "Cut",
    "Interceptor",
    "Run",
    "SplitModel",
    "SplitTensor",
    "all_reduce",
    "common_randomness",
    "evaluating",
    "even_bounds",
    "find_mixing",
    "gather",
    "is_close",
    "is_probing",
    "label",
    "largest_share",
    "map_tensors",
    "own_randomness",
    "reduce_scatter",
    "split_models",
    "sum_over",
    "unnoticed",
    "whole_for",
    "why_unsplittable",
    "with_whole_gradients",
    "with_whole_tensors",
]

"""Tensor and expert parallelism. docs/architecture.md says how the parts fit together."""

from shardwise.model_parallel.divided_model import DividedModel, why_undividable
from shardwise.model_parallel.division import Division
from shardwise.model_parallel.dtensors import adopt_dtensors, tensor_ranks_of
from shardwise.model_parallel.experts import by_expert, find_experts
from shardwise.model_parallel.layer import Layer
from shardwise.model_parallel.plan import Planned, Region, read_plan

__all__ = [
    "DividedModel",
    "Division",
    "Layer",
    "Planned",
    "Region",
    "adopt_dtensors",
    "by_expert",
    "find_experts",
    "read_plan",
    "tensor_ranks_of",
    "why_undividable",
]

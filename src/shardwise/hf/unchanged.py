"""`shardwise run --accelerate`: what a rank does before the script, so that all its Accelerators and Trainers shard."""

import json
import os
from collections.abc import Callable
from functools import cache, partial, wraps
from inspect import signature
from types import MethodType, ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardwise.comm import init
from shardwise.engine import Parallel, Precision
from shardwise.errors import ShardwiseError
from shardwise.imports import when_imported

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def install(flags: str) -> None:
    """`flags` is JSON, with the options that were given on the command line."""
    given = json.loads(flags)
    if mixed_precision := given.pop("mixed_precision", None):
        os.environ["ACCELERATE_MIXED_PRECISION"] = mixed_precision
    # Not before the script needs them: the checks take a process group, and the script may still hide the GPUs.
    options = cache(partial(_shard_options, given))
    when_imported("accelerate.state", _patch_state)
    when_imported("accelerate.accelerator", partial(_patch_accelerator, options))
    when_imported("transformers.trainer", partial(_patch_trainer, options))


def _shard_options(flags: dict[str, Any]) -> dict[str, Any]:
    options = dict(flags)
    names = {"compute": "precision", "reduce": "reduce_dtype", "grad": "grad_dtype"}
    precision = {name: _DTYPES[dtype] for name, flag in names.items() if (dtype := options.pop(flag, None)) in _DTYPES}
    if (residual := options.pop("residual", False)) or precision:
        options["precision"] = Precision(**precision, residual=residual)  # type: ignore[arg-type]
    if units := options.pop("recompute_units", 0):
        options["recompute"] = units
    if "bucket_mib" in options:
        options["bucket_bytes"] = int(options.pop("bucket_mib") * 2**20)
    if sizes := {
        flag: size for flag in ("replicas", "context", "tensor", "expert") if (size := options.pop(flag, 1)) > 1
    }:
        init()
        for flag, size in sizes.items():
            if (ranks := dist.get_world_size()) % size:
                raise ShardwiseError(f"--{flag} {size} does not divide the job's {ranks} ranks.")
        options["parallel"] = Parallel(replicate=sizes.pop("replicas", 1), **sizes)
    return options


def _patch_state(module: ModuleType) -> None:
    """Without GPUs, and unless it is told `cpu=True`, Accelerate takes each rank for a job of one."""
    inner = module.PartialState.__init__

    @wraps(inner)
    def start(self: Any, cpu: bool = False, **kwargs: Any) -> None:
        if not self._shared_state:
            # A timeout that the user has set outranks the script's.
            cpu |= init(timeout=None if "SHARDWISE_TIMEOUT" in os.environ else kwargs.get("timeout")).type == "cpu"
            if cpu:
                os.environ["ACCELERATE_USE_CPU"] = "true"
                kwargs.pop("backend", None)  # InitProcessGroupKwargs says "nccl" by default.
        inner(self, cpu, **kwargs)

    module.PartialState.__init__ = start


def _patch_accelerator(options: Callable[[], dict[str, Any]], module: ModuleType) -> None:
    inner = module.Accelerator.__init__

    @wraps(inner)
    def start(self: Any, *args: Any, **kwargs: Any) -> None:
        from shardwise.hf.accelerator_setup import enable_accelerator, rival_problems

        if problem := next(rival_problems(signature(inner).bind(self, *args, **kwargs).arguments), None):
            raise ShardwiseError(problem)
        inner(self, *args, **kwargs)
        enable_accelerator(self, options())

    module.Accelerator.__init__ = start


def _patch_trainer(options: Callable[[], dict[str, Any]], module: ModuleType) -> None:
    """The model is sharded at the trainer's first use, which is when DDP would wrap it.

    By then a subclass has made its reference model, and the script has made its last changes.
    """
    inner, move = module.Trainer.__init__, module.Trainer._move_model_to_device

    def sharding_first(name: str, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        from shardwise.hf.takeover import take_over
        from shardwise.hf.trainer import ShardedTrainer

        if not isinstance(trainer, ShardedTrainer):
            take_over(trainer, dict(options()))
        return getattr(type(trainer), name)(trainer, *args, **kwargs)

    @wraps(inner)
    def start(self: Any, *args: Any, **kwargs: Any) -> None:
        inner(self, *args, **kwargs)
        for name in ("train", "evaluate", "predict"):  # On the instance, to come before a subclass's own.
            method = wraps(getattr(type(self), name))(partial(sharding_first, name))
            setattr(self, name, MethodType(method, self))

    @wraps(move)
    def move_if_it_fits(self: Any, model: nn.Module, device: torch.device) -> None:
        try:
            move(self, model, device)
        except torch.OutOfMemoryError:
            model.cpu()  # It is sharded from there.

    module.Trainer.__init__, module.Trainer._move_model_to_device = start, move_if_it_fits

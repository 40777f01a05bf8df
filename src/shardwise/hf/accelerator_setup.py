"""Turn on sharding in a live Accelerator, or say why that cannot work."""

import os
from collections.abc import Iterator
from functools import cache, wraps
from inspect import signature
from types import ModuleType
from typing import Any

import torch.distributed as dist
from accelerate.utils import DDPCommunicationHookType, DynamoBackend

from shardwise.comm import init
from shardwise.engine import arrange, is_sharded, shard
from shardwise.errors import ShardwiseError
from shardwise.hf.accelerator import adapt, not_a_url
from shardwise.hf.diffusers_ema import patch_ema_model
from shardwise.hf.sharding import has_shards
from shardwise.imports import when_imported
from shardwise.object_store import is_url

_OPTIONS = tuple(signature(shard).parameters)[1:]
_RIVALS = {"fsdp": "FSDP", "deepspeed": "DeepSpeed", "megatron_lm": "Megatron-LM"}
OTHER_PARALLELISM = (
    "Remove `parallelism_config` and any tensor-parallel plan: Shardwise lays out the ranks itself. Pass it "
    "parallel=Parallel(context=C, tensor=T, expert=E), or --context, --tensor and --expert."
)


def enable_accelerator(accelerator: Any, options: dict[str, Any]) -> None:
    """A local call, since a script may make an Accelerator on one rank. A second call adds to the first's options."""
    check_options(options)
    init()
    if problem := next(_problems(accelerator, options), None):
        raise ShardwiseError(problem)
    adapt(accelerator)
    options = {name: list(value) if isinstance(value, Iterator) else value for name, value in options.items()}
    accelerator.shard_options = (accelerator.shard_options or {}) | options
    when_imported("diffusers.training_utils", patch_ema_model)
    when_imported("accelerate.local_sgd", _refuse_local_sgd)


@cache
def _refuse_local_sgd(module: ModuleType) -> None:
    """It would run, and silently be ordinary data parallelism."""
    inner = module.LocalSGD.__enter__

    @wraps(inner)
    def enter(self: Any) -> Any:
        if self.enabled and has_shards(self.model):
            raise ShardwiseError(
                "LocalSGD needs a model of its own on each rank, and the ranks share a sharded one. Pass it "
                "enabled=False. To communicate less often, accumulate gradients, with keep_bytes or --keep-bytes."
            )
        return inner(self)

    module.LocalSGD.__enter__ = enter


def check_options(options: dict[str, Any]) -> None:
    if unknown := sorted(options.keys() - _OPTIONS):
        raise ShardwiseError(f"enable has no option {unknown[0]!r}. It takes shard's: {', '.join(_OPTIONS)}.")


def rival_problems(arguments: dict[str, Any]) -> Iterator[str]:
    """What is wrong with an Accelerator's arguments, or with the variables that stand for them.

    An Accelerator that is given a plugin sets its variable, so one that exists already is judged by those.
    """
    for key, rival in _RIVALS.items():
        plugin, variable = f"{key}_plugin", f"ACCELERATE_USE_{key.upper()}"
        if arguments.get(plugin) or arguments.get(f"{plugin}s") or os.environ.get(variable, "").lower() == "true":
            yield (
                f"Accelerate is set up for {rival}, whose place Shardwise takes. Remove `{plugin}`, unset "
                f"{variable}, and start the script with `shardwise run` or torchrun."
            )
    if str(arguments.get("mixed_precision") or os.environ.get("ACCELERATE_MIXED_PRECISION")) == "fp8":
        yield "Shardwise does not train in fp8. Use `bf16`."
    if arguments.get("parallelism_config") or arguments.get("torch_tp_plugin"):
        yield OTHER_PARALLELISM


def _problems(accelerator: Any, options: dict[str, Any]) -> Iterator[str]:
    ranks, compiling = dist.get_world_size(), accelerator.state.dynamo_plugin
    yield from rival_problems({name: getattr(accelerator, name) for name in ("mixed_precision", "parallelism_config")})
    if accelerator.device.type not in ("cpu", "cuda"):
        yield f"Accelerate has chosen the device {accelerator.device}, and Shardwise runs on CUDA and on the CPU."
    if accelerator.num_processes != ranks:
        yield (
            f"The job has {ranks} ranks and the Accelerator knows of {accelerator.num_processes}, so they would read "
            "the same samples and write the same files. Start the script with `shardwise run --accelerate`. Or pass "
            "Accelerator(cpu=True) without GPUs, and call shardwise.init() first under srun or mpirun."
        )
    if len(arrange(options.get("mesh"), options.get("parallel"))[0].ranks) != ranks:
        yield "Accelerate deals its samples to all ranks, so `mesh` must hold them all."
    if is_url(accelerator.project_dir or ""):
        yield not_a_url("Accelerate's project_dir")
    if accelerator.ddp_handler and accelerator.ddp_handler.comm_hook != DDPCommunicationHookType.NO:
        yield (
            "Remove `comm_hook` from DistributedDataParallelKwargs. To reduce gradients in 16 bits, use "
            "Precision(reduce=torch.bfloat16), or --reduce-dtype bf16."
        )
    if compiling.backend != DynamoBackend.NO and compiling.fullgraph and not compiling.use_regional_compilation:
        yield "A sharded model gathers weights between its blocks, so `fullgraph` needs `use_regional_compilation`."
    trained = (each for model in accelerator._models for each in model.parameters() if each.requires_grad)
    if getattr(accelerator, "shard_options", None) is None and not all(map(is_sharded, trained)):
        yield "This accelerator has already prepared a model. Call enable straight after making the accelerator."

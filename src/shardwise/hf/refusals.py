"""What a Trainer may be set up to do, but cannot do with a sharded model."""

from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
import transformers

from shardwise.engine import arrange
from shardwise.errors import ShardwiseError
from shardwise.hf.accelerator import not_a_url
from shardwise.hf.accelerator_setup import OTHER_PARALLELISM
from shardwise.hf.trainer import ShardedTrainer
from shardwise.object_store import is_url

# The choices of `optim` that work on a sharded model.
_ELEMENTWISE = ("adamw_torch", "adamw_torch_fused", "sgd", "adagrad", "rmsprop")
_PER_TENSOR = (
    *("adafactor", "adamw_torch_4bit", "adamw_torch_8bit", "adamw_bnb_8bit", "adamw_8bit", "ademamix", "ademamix_8bit"),
    *("lion_8bit", "lion_32bit", "rmsprop_bnb", "rmsprop_bnb_8bit", "rmsprop_bnb_32bit"),
    *(f"paged_{name}_{bits}bit" for name in ("adamw", "ademamix", "lion") for bits in (8, 32)),
)


def check_class(trainer: Any) -> None:
    if not isinstance(trainer, transformers.Trainer):
        raise ShardwiseError(f"enable takes a transformers.Trainer, not a {type(trainer).__name__}.")
    if isinstance(trainer, ShardedTrainer):
        raise ShardwiseError("Shardwise is already enabled for this trainer. Call enable once.")
    # If one of these were renamed, the Trainer would save or load by its own means, and no error would say so.
    overridden = (name for name in vars(ShardedTrainer) if not name.startswith("__"))
    if lacking := [name for name in overridden if not hasattr(transformers.Trainer, name)]:
        raise ShardwiseError(
            f"The Trainer of transformers {transformers.__version__} has no {lacking[0]}, which Shardwise replaces. "
            "Run: pip install 'transformers==5.27.*'"
        )


def check_setup(trainer: Any, options: dict[str, Any]) -> None:
    if problem := next(_problems(trainer, options), None):
        raise ShardwiseError(problem)


def _problems(trainer: Any, options: dict[str, Any]) -> Iterator[str]:
    args, accelerator, ranks = trainer.args, trainer.accelerator, dist.get_world_size()
    for name, rival in (("fsdp", "FSDP"), ("deepspeed", "DeepSpeed")):
        if getattr(args, name, None):
            yield f"Remove `{name}` from the training arguments: Shardwise takes the place of {rival}."
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or accelerator.distributed_type == "MEGATRON_LM":
        yield (
            "Accelerate is set up for FSDP, DeepSpeed or Megatron-LM, whose place Shardwise takes. Start the script "
            "with `shardwise run` or torchrun, or take that out of Accelerate's config."
        )
    if getattr(accelerator, "parallelism_config", None) is not None:
        yield OTHER_PARALLELISM
    if trainer.is_model_parallel or getattr(trainer.model, "is_distributed_loading_by_transformers", False):
        yield "The model is already spread over devices. Load it without `device_map` or `distributed_config`."
    if accelerator.mixed_precision == "fp8":
        yield "Shardwise does not train in fp8. Use `bf16`."
    if is_url(args.output_dir):
        yield not_a_url("The Trainer's output_dir")
    if trainer.model_wrapped is not trainer.model:
        yield "This trainer has already wrapped its model. Call enable straight after making the trainer."
    if args.world_size != ranks:
        yield (
            f"The job has {ranks} ranks and the Trainer knows of {args.world_size}, so they would read the same "
            "samples. Under srun or mpirun, call shardwise.init() before making the training arguments. Without GPUs, "
            "pass `use_cpu=True` in the training arguments."
        )
    if args.n_gpu > 1:
        yield (
            f"One process has {args.n_gpu} GPUs, so the Trainer would use DataParallel. Start the script with "
            f"`shardwise run --nproc {args.n_gpu}` or torchrun, or choose one GPU with CUDA_VISIBLE_DEVICES."
        )
    grid, parallel = arrange(options.get("mesh"), options.get("parallel"))
    if len(grid.ranks) != ranks:
        yield "The Trainer deals its samples to all ranks, so `mesh` must hold them all."
    if parallel.context * parallel.tensor > 1 and hasattr(args, "num_generations"):
        yield (
            f"{type(trainer).__name__} draws other completions on each rank, and the ranks of a context or tensor "
            "group need the same batch. Leave out context and tensor parallelism."
        )
    yield from _optimizer_problems(trainer)


def _optimizer_problems(trainer: Any) -> Iterator[str]:
    optim = getattr(trainer.args.optim, "value", trainer.args.optim)
    is_users_own = trainer.optimizer is not None or trainer.optimizer_cls_and_kwargs is not None
    if not is_users_own and optim not in (*_ELEMENTWISE, *_PER_TENSOR):
        yield (
            f"optim={optim!r} is not known to work on a sharded model. Choose one of "
            f"{', '.join((*_ELEMENTWISE, *_PER_TENSOR))}. If its update of each tensor depends on that tensor alone, "
            "make it yourself, and give the Trainer `optimizers=(shardwise.per_tensor(optimizer), None)`."
        )

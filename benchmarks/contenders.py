"""The same training step under each library: fp32, fused AdamW, gradients clipped to a global norm of 1."""

import os
import sys
import warnings
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import shardwise as sw

ADAMW: dict[str, Any] = {"lr": 1e-4, "weight_decay": 0.01, "fused": True}
MAX_NORM = 1.0


class Contender:
    label: ClassVar[str]
    needs: ClassVar[str] = "torch"
    model: Any
    optimizer: torch.optim.Optimizer

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        raise NotImplementedError

    @classmethod
    def installed(cls) -> bool:
        return find_spec(cls.needs) is not None

    @classmethod
    def import_library(cls, device: torch.device) -> None:
        """Called before memory is counted."""

    def step(self, tokens: Tensor) -> Tensor:
        loss = self.gradients(tokens)
        self.update()
        return loss

    def gradients(self, tokens: Tensor) -> Tensor:
        loss = self.model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        self.clip()
        return loss.detach()

    def clip(self) -> None:
        nn.utils.clip_grad_norm_(self.optimizer.param_groups[0]["params"], MAX_NORM, foreach=True)

    def update(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()


class Shardwise(Contender):
    """Default options."""

    label = "Shardwise"
    options: ClassVar[dict[str, Any]] = {}

    @classmethod
    def import_library(cls, device: torch.device) -> None:
        _ = sw.shard, sw.AdamW  # The package imports its parts on first use.

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.model = sw.shard(model, device=device, **self.options)
        self.optimizer = sw.AdamW(model.parameters(), **ADAMW)

    def clip(self) -> None:
        sw.clip_grad_norm_(self.model, MAX_NORM)


class ShardedGrads(Shardwise):
    label = '`"grads"`'
    options: ClassVar[dict[str, Any]] = {"strategy": "grads"}


class ShardedOptimizer(Shardwise):
    label = '`"optimizer"`'
    options: ClassVar[dict[str, Any]] = {"strategy": "optimizer"}


class Unsharded(Shardwise):
    label = '`"none"`'
    options: ClassVar[dict[str, Any]] = {"strategy": "none"}


class Ddp(Contender):
    """With gradients that are views of its buckets, and without sending the constant buffers in every forward."""

    label = "DDP"

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.model = DistributedDataParallel(model.to(device), gradient_as_bucket_view=True, broadcast_buffers=False)
        self.optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)


class Fsdp2(Contender):
    """As PyTorch's tutorial has it: each block, then the root, which stays gathered between forward and backward."""

    label = "FSDP2"
    options: ClassVar[dict[str, Any]] = {}

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.model = shard_with_fsdp2(model, device, **self.options)
        self.optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)

    def state(self) -> dict[str, Any]:
        """What DCP saves, and loads into."""
        return dict(zip(("model", "optimizer"), get_state_dict(self.model, self.optimizer), strict=True))

    def set_state(self, state: dict[str, Any]) -> None:
        set_state_dict(self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


class Fsdp2Unsharded(Fsdp2):
    """Its fastest setting, which keeps all weights gathered from forward to backward."""

    label = "FSDP2, no resharding"
    options: ClassVar[dict[str, Any]] = {"reshard_after_forward": False}


class DeepSpeed(Contender):
    """ZeRO-3 with buckets of one block. Small parameters stay whole, as transformers configures it.

    The limits on live parameters are DeepSpeed's own, under which a model of less than a billion parameters is gathered
    only once per step: that favours its time over its memory.
    """

    label = "DeepSpeed ZeRO-3"
    needs = "deepspeed"
    stage = 3

    @classmethod
    def import_library(cls, device: torch.device) -> None:
        os.environ["DS_ACCELERATOR"] = device.type
        # It compiles its CPU collectives on first use, with the ninja that was installed beside this interpreter.
        os.environ["PATH"] += os.pathsep + os.path.dirname(sys.executable)
        import deepspeed

        deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False, verbose=False)

    def __init__(self, model: Any, device: torch.device) -> None:
        import deepspeed

        block = max(sum(p.numel() for p in block.parameters()) for block in blocks(model))
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": MAX_NORM,
            "steps_per_print": sys.maxsize,
            "zero_optimization": {
                "stage": self.stage,
                "overlap_comm": True,
                "contiguous_gradients": True,
                "reduce_bucket_size": block,
                "stage3_prefetch_bucket_size": block,
                "stage3_param_persistence_threshold": 10 * model.config.hidden_size,
            },
        }
        optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
        self.model, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        warnings.simplefilter("ignore", FutureWarning)  # Or torch prints one for each of its collectives.

    def step(self, tokens: Tensor) -> Tensor:
        loss = self.model(input_ids=tokens, labels=tokens).loss
        self.model.backward(loss)
        self.model.step()
        return loss.detach()


class DeepSpeedStage2(DeepSpeed):
    label = "DeepSpeed ZeRO-2"
    stage = 2


class DeepSpeedStage1(DeepSpeed):
    label = "DeepSpeed ZeRO-1"
    stage = 1


class NoCommunication(Contender):
    """A sharded step's arithmetic alone: the whole forward and backward, then clipping and AdamW on this rank's share.

    The ranks never exchange anything, so only the first loss is that of the real training run.
    """

    label = "No communication"

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.model = model.to(device)
        self.shares = {parameter: self._share(parameter.detach()) for parameter in model.parameters()}
        self.optimizer = torch.optim.AdamW(self.shares.values(), **ADAMW)

    @staticmethod
    def _share(tensor: Tensor) -> Tensor:
        return tensor.view(-1).tensor_split(dist.get_world_size())[dist.get_rank()]

    def clip(self) -> None:
        for parameter, share in self.shares.items():
            share.grad = None if parameter.grad is None else self._share(parameter.grad)
        super().clip()

    def update(self) -> None:
        super().update()
        self.model.zero_grad()


def blocks(model: Any) -> Iterable[nn.Module]:
    return [module for module in model.modules() if type(module).__name__ in model._no_split_modules]


def shard_with_fsdp2(model: nn.Module, device: torch.device, **options: Any) -> nn.Module:
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*blocks(model), model):
        fully_shard(module, mesh=mesh, **options)
    return model


CONTENDERS: dict[str, type[Contender]] = {
    "shardwise": Shardwise,
    "fsdp2": Fsdp2,
    "fsdp2-no-reshard": Fsdp2Unsharded,
    "deepspeed": DeepSpeed,
    "no-communication": NoCommunication,
    "grads": ShardedGrads,
    "deepspeed-2": DeepSpeedStage2,
    "optimizer": ShardedOptimizer,
    "deepspeed-1": DeepSpeedStage1,
    "none": Unsharded,
    "ddp": Ddp,
}

"""What the strategies for Trainer and for Fabric share: options, the start of the job and the checkpoint plugin."""

import inspect
from contextlib import AbstractContextManager, nullcontext
from difflib import get_close_matches
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardwise.comm import as_seconds
from shardwise.comm.startup import default_timeout
from shardwise.engine import data_rank_under, shard
from shardwise.errors import ShardwiseError
from shardwise.lightning import megatron_state
from shardwise.lightning.checkpoint_io import AUTO, ShardwiseCheckpointIO
from shardwise.lightning.preparing import prepare
from shardwise.lightning.process_group import mesh_for, set_up_process_group
from shardwise.lightning.sampler import DataSampler

_SHARD_OPTIONS = tuple(inspect.signature(shard).parameters)[1:]
_LIGHTNING_OPTIONS = ("accelerator", "parallel_devices", "cluster_environment", "process_group_backend")


class SharedStrategy:
    """Goes before Lightning's `DDPStrategy`, which brings the launcher, the samplers and the collectives.

    Args:
        data_sampler: An object whose `transform_dataloader` is given every data loader, such as a `DataSampler`.
        store: A `torch.distributed.Store` for the process group. It may also be set later, as an attribute.
        ckpt_format: As `ShardwiseCheckpointIO`'s `format`. By default, DDP's single file wherever that can be written.
        ckpt_async_save: Write checkpoints as folders, in the background.
        ckpt_save_optimizer, ckpt_load_optimizer: Whether a Trainer's checkpoints get, and give, optimizer state.
        checkpoint_io, precision_plugin: Lightning's plugins.
        options: Those of `shardwise.shard`, and `accelerator`, `parallel_devices`, `cluster_environment` and
            `process_group_backend`. `mesh` may be the sizes `(replicate, shard)`, `weights` a checkpoint,
            and `ignore` a function that is given the module once it is built, and returns what to leave alone.
    """

    root_device: torch.device
    accelerator: Any

    def __init__(
        self,
        *,
        data_sampler: Any = None,
        store: dist.Store | None = None,
        ckpt_format: str = AUTO,
        ckpt_async_save: bool = False,
        ckpt_save_optimizer: bool = True,
        ckpt_load_optimizer: bool = True,
        checkpoint_io: Any = None,
        precision_plugin: Any = None,
        **options: Any,
    ) -> None:
        known = (*_SHARD_OPTIONS, *_LIGHTNING_OPTIONS, *megatron_state.SIZES)
        for name in options.keys() - set(known):
            close = get_close_matches(name, [*known, *inspect.signature(SharedStrategy).parameters], n=1, cutoff=0.5)
            cure = f"Did you mean {close[0]}?" if close else "It takes those of shardwise.shard, and a few of its own."
            raise ShardwiseError(f"{type(self).__name__} has no option {name!r}. {cure}")
        megatron_state.require_data_parallel(options, type(self).__name__)
        ShardwiseCheckpointIO(ckpt_format, ckpt_async_save)  # It checks them.
        if data_sampler is not None and not hasattr(data_sampler, "transform_dataloader"):
            raise ShardwiseError(
                f"data_sampler is a {type(data_sampler).__name__}, which has no transform_dataloader. Pass a "
                "shardwise.lightning.DataSampler, and give a sampler of torch's to the DataLoader."
            )
        super().__init__(**{name: options[name] for name in _LIGHTNING_OPTIONS if name in options})
        self.options = {name: options[name] for name in _SHARD_OPTIONS if name in options}
        self.data_sampler, self.store = data_sampler, store
        self.ckpt_format, self.ckpt_async_save = ckpt_format, ckpt_async_save
        self.ckpt_save_optimizer, self.ckpt_load_optimizer = ckpt_save_optimizer, ckpt_load_optimizer
        self.checkpoint_io = checkpoint_io
        self._adopt_precision(precision_plugin)

    def _adopt_precision(self, plugin: Any) -> None:
        raise NotImplementedError

    @property
    def checkpoint_io(self) -> Any:
        if self._checkpoint_io is None:
            self._checkpoint_io: Any = ShardwiseCheckpointIO(format=self.ckpt_format, async_save=self.ckpt_async_save)
        return super().checkpoint_io  # type: ignore[misc]

    @checkpoint_io.setter
    def checkpoint_io(self, plugin: Any) -> None:
        is_new = plugin is not None and plugin is not self._checkpoint_io
        if is_new and (self.ckpt_format not in (AUTO, "native") or self.ckpt_async_save):
            raise ShardwiseError(
                f"ckpt_format and ckpt_async_save set up the default CheckpointIO, and {type(plugin).__name__} takes "
                "its place. Leave them out, or pass ShardwiseCheckpointIO(format=..., async_save=...)."
            )
        self._checkpoint_io = plugin

    @property
    def data_rank(self) -> tuple[int, int]:
        """As `shardwise.data_rank`, before there is a model."""
        own: Any = self
        if dist.is_initialized() and not isinstance(self.options.get("mesh"), tuple | list):
            index, count = data_rank_under(self.options)
            if count < own.world_size:
                return index, count
        return own.global_rank, own.world_size

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return dict(zip(("rank", "num_replicas"), self.data_rank, strict=True))

    def process_dataloader(self, dataloader: Any) -> Any:
        return dataloader if self.data_sampler is None else self.data_sampler.transform_dataloader(dataloader)

    def _tell_sampler(self) -> None:
        if isinstance(self.data_sampler, DataSampler):
            self.data_sampler.data_rank = self.data_rank

    def _set_up_process_group(self, backend: str) -> None:
        chosen = self.options.get("device")
        if chosen is not None and torch.device(chosen) not in (self.root_device, torch.device(self.root_device.type)):
            raise ShardwiseError(
                f"device={chosen!r} is not {self.root_device}, where Lightning puts the batches. Leave it out, and "
                "choose with `accelerator` and `devices`."
            )
        timeout = self.options.get("timeout")
        set_up_process_group(self, backend, default_timeout() if timeout is None else as_seconds(timeout))
        self.options["mesh"] = mesh_for(self.options.get("mesh"), self.root_device)
        megatron_state.set_up(self.root_device)
        self._tell_sampler()

    def _prepare(self, module: nn.Module, setting: str, *, will_be_loaded: bool = False) -> None:
        prepare(module, self.options, self.root_device, setting, will_be_loaded=will_be_loaded)
        # `shard` makes the GPU numbered LOCAL_RANK the current one, and `devices=[1, 0]` means another.
        self.accelerator.setup_device(self.root_device)

    def _building_context(self, empty_init: bool | None) -> AbstractContextManager[Any]:
        """Never the GPU, which may have no room for the whole model."""
        if empty_init is None:
            empty_init = any(self.options.get(name) is not None for name in ("weights", "init"))
        return torch.device("meta") if empty_init else nullcontext()

"""The strategy for Lightning's Trainer."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from lightning.fabric.strategies import Strategy as AnyFabricStrategy
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn

from shardwise.engine import no_sync, strategy_of
from shardwise.errors import ShardwiseError
from shardwise.lightning import last_checkpoint, megatron_state, registration
from shardwise.lightning.base import SharedStrategy
from shardwise.lightning.callbacks import average_masters, patch_callbacks
from shardwise.lightning.fabric import ShardwiseFabricStrategy
from shardwise.lightning.preparing import HALF_DTYPES, clip_by_norm, is_prepared, trains_ignored
from shardwise.lightning.requeue import Requeue
from shardwise.lightning.resuming import Resuming
from shardwise.lightning.steps import StepLog


class ShardwiseStrategy(SharedStrategy, Resuming, DDPStrategy):
    """Runs an unchanged LightningModule sharded, on CPUs or GPUs. See `SharedStrategy` for the options.

    The module is sharded in place, and stays so when the run ends. Fabric takes this class too.
    """

    strategy_name = "shardwise"
    _precision = None
    """Fabric looks here for a plugin."""
    _requeue: Requeue | None = None

    def _adopt_precision(self, plugin: Any) -> None:
        self.precision_plugin = self._precision = plugin

    def _become_fabrics(self, plugin: Any) -> None:
        if type(self) is not ShardwiseStrategy:
            raise ShardwiseError(f"For Fabric, derive {type(self).__name__} from ShardwiseFabricStrategy.")
        self.__class__ = ShardwiseFabricStrategy
        ShardwiseFabricStrategy._adopt_precision(self, plugin)

    # Trainer and Fabric call methods of the same names with other arguments, so one class cannot serve both. Only
    # Fabric sets this attribute, and it does so before it calls any method.
    precision = property(lambda self: self.precision_plugin, _become_fabrics)

    def setup_distributed(self) -> None:
        reset_seed()
        self.set_world_ranks()
        self._process_group_backend = self._get_process_group_backend()
        megatron_state.check_configs(self.lightning_module)
        self._set_up_process_group(self._process_group_backend)

        trainer = self.lightning_module.trainer
        if not any(isinstance(callback, StepLog) for callback in trainer.callbacks):
            trainer.callbacks.insert(0, StepLog())
        self._log = next(callback for callback in trainer.callbacks if isinstance(callback, StepLog))
        if self._requeue is None or self._requeue.trainer is not trainer:
            self._requeue = Requeue(trainer) if Requeue.is_wanted(self.cluster_environment) else None

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        self._connect_sampler(self.lightning_module.trainer)  # Its place in the data is about to be restored.
        average_masters(self.lightning_module.trainer.callbacks)
        return super().load_checkpoint(checkpoint_path, weights_only)

    def _connect_sampler(self, trainer: Any) -> None:
        """Not before the data module's `setup`, which may be what makes the sampler."""
        if self.data_sampler is None:
            offered = getattr(trainer.datamodule, "data_sampler", None)
            self.data_sampler = offered if hasattr(offered, "transform_dataloader") else None
        self._tell_sampler()
        if hasattr(self.data_sampler, "connect"):
            self.data_sampler.connect(trainer)

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        with self._building_context(empty_init), self.precision_plugin.tensor_init_context():
            yield

    def setup(self, trainer: Any) -> None:
        self.accelerator.setup(trainer)
        self._connect_sampler(trainer)
        average_masters(trainer.callbacks)
        self._shard_module()
        patch_callbacks(trainer.callbacks)
        if trains_ignored(self.lightning_module):
            self.precision_plugin.clip_grad_by_norm = clip_by_norm
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    def _shard_module(self, *, will_be_loaded: bool = False) -> None:
        module, plugin = self.lightning_module, self.precision_plugin
        if not is_prepared(module) and module.trainer.state.fn == TrainerFn.FITTING and self._layer_sync:
            self._layer_sync.apply(module)
        if plugin.precision not in HALF_DTYPES:  # That would round what is to be the masters.
            plugin.convert_module(module)
        self._prepare(module, plugin.precision, will_be_loaded=will_be_loaded)

    def model_to_device(self) -> None:
        """`shard` moves only this rank's part."""

    def block_backward_sync(self) -> AbstractContextManager[None]:
        """Between accumulated batches. Only a model whose gradients are whole anyway can keep them at no cost."""
        keeps_whole = strategy_of(self.lightning_module) in ("optimizer", "none")
        return no_sync(self.lightning_module) if keeps_whole else nullcontext()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step("training", self.precision_plugin.train_step_context(), args, kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step("validation", self.precision_plugin.val_step_context(), args, kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step("test", self.precision_plugin.test_step_context(), args, kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step("predict", self.precision_plugin.predict_step_context(), args, kwargs)

    def _step(self, stage: str, precision: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with precision:
            output = getattr(self.lightning_module, f"{stage}_step")(*args, **kwargs)
            return self._log.reduce(self.lightning_module, stage, args[0], output)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """Lightning would round a mean of integers down, and it divides each metric by such a mean of sample counts."""
        is_count = isinstance(tensor, torch.Tensor) and not (tensor.is_floating_point() or tensor.is_complex())
        if is_count and isinstance(reduce_op, str) and reduce_op in ("mean", "avg"):
            tensor = tensor.float()
        return super().reduce(tensor, group, reduce_op)

    def on_validation_end(self) -> None:
        if self._requeue is not None and self.lightning_module.trainer.state.fn != TrainerFn.FITTING:
            self._requeue.check()

    on_test_end = on_predict_end = on_validation_end

    def teardown(self) -> None:
        """As Lightning's, less the moves to the CPU: the whole model may fit nowhere."""
        for part in (self.cluster_environment, self.precision_plugin, self.accelerator, self.checkpoint_io):
            part.teardown()

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        strategy_registry.register(cls.strategy_name, cls, override=True)


AnyFabricStrategy.register(ShardwiseStrategy)
ShardwiseStrategy.register(ShardwiseFabricStrategy)
registration.install()  # torch may have been told not to load entry points.

last_checkpoint.install(ShardwiseStrategy)

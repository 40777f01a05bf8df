"""Loss reductions, and what is logged of each step."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.utilities.data import _extract_batch_size
from torch import Tensor

from shardwise.engine import join
from shardwise.errors import ShardwiseError


class StepLog(Callback):
    """Comes first among the callbacks, so that those which watch a metric see this step's.

    Losses are averaged over the ranks here and not in the step. Ranks may take different paths through a step, and one
    that waited in an all-reduce could not serve its weights to the others.
    """

    def __init__(self) -> None:
        self._average: Any = None
        self._global_step = 0
        self._own_keys: set[str] = set()

    def reduce(self, module: Any, stage: str, batch: Any, output: Any) -> Any:
        """What the step is to return, after the module's reduction for this stage if it has one."""
        self._global_step = module.trainer.global_step
        candidates = (getattr(module, name, None) for name in (f"{stage}_loss_reduction", "loss_reduction"))
        # A module that knows nothing of this convention may well have `loss_reduction = "mean"`.
        reduction = next((candidate for candidate in candidates if hasattr(candidate, "forward")), None)
        if reduction is None or output is None:
            self._average = _loss_in(output, stage)
            return output
        result = reduction.forward(batch, output)
        if not (isinstance(result, tuple | list) and len(result) == 2 and _has_average(result[1], stage)):
            raise ShardwiseError(
                f"{type(reduction).__name__}.forward(batch, output) must return the loss and a dict with 'avg', as in "
                "`return loss, {'avg': loss.detach()}`."
            )
        loss, reduced = result
        self._average = reduced.get("avg")
        return reduced if stage == "predict" else loss

    def on_train_batch_start(self, *args: Any) -> None:
        self._average = None

    def on_train_batch_end(self, trainer: Any, module: Any, *args: Any) -> None:
        self._log(trainer, "global_step", float(self._global_step), prog_bar=True, batch_size=1)
        self._log_average(trainer, "reduced_train_loss", prog_bar=True, batch_size=1)

    def on_validation_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._log_average(trainer, "test_loss" if trainer.testing else "val_loss", batch_size=_size_of(batch))
        # Lightning combines the ranks' metrics after each loader, of which other ranks may have batches left.
        loop = trainer._evaluation_loop
        if loop.batch_progress.is_last_batch or batch_idx + 1 == loop.max_batches[dataloader_idx]:
            join(module)

    on_test_batch_end = on_validation_batch_end

    def on_predict_epoch_end(self, trainer: Any, module: Any) -> None:
        join(module)

    def _log_average(self, trainer: Any, name: str, **options: Any) -> None:
        average, self._average = self._average, None
        if average is not None:
            self._log(trainer, name, average, sync_dist=True, **options)

    def _log(self, trainer: Any, name: str, value: Any, **options: Any) -> None:
        """Unless the module logs that name itself."""
        results = trainer._results
        if trainer.barebones or any(m.meta.name == name and key not in self._own_keys for key, m in results.items()):
            return
        before = set(results)
        trainer.lightning_module.log(name, value, **options)
        self._own_keys |= results.keys() - before


def _loss_in(output: Any, stage: str) -> Tensor | None:
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if not (isinstance(loss, Tensor) and loss.is_floating_point()):
        return None
    # An evaluation step may return predictions, of which a last batch may have just one.
    is_scalar = loss.numel() == 1 if stage == "training" else loss.ndim == 0
    return loss.detach() if is_scalar else None


def _has_average(reduced: Any, stage: str) -> bool:
    return isinstance(reduced, Mapping) and (stage == "predict" or "avg" in reduced)


def _size_of(batch: Any) -> int:
    """By the first tensor, as Lightning does, but with no warning or error for a batch that does not tell."""
    return next(filter(None, _extract_batch_size(batch)), 1)

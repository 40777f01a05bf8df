"""Loss reductions, and what is logged of each step."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.utilities.data import _extract_batch_size
from torch import Tensor

from shardwise.engine import join
from shardwise.errors import ShardwiseError

_SOURCE = "shardwise"
"""In place of a hook's name. Lightning would mix ours with what the module logs in that hook under the same name."""


class StepLog(Callback):
    """Comes first among the callbacks, so that those which watch a metric see this step's.

    Losses are averaged over the ranks here and not in the step. Ranks may take different paths through a step, and one
    that waited in an all-reduce could not serve its weights to the others.
    """

    def __init__(self) -> None:
        self._average: Any = None
        self._global_step = 0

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
        _log(trainer, "global_step", self._global_step, prog_bar=True, batch_size=1)
        self._log_average(trainer, "reduced_train_loss", prog_bar=True, batch_size=1)

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        """Lightning combines the ranks' metrics after each loader, of which other ranks may have batches left.

        No hook comes between the two, and a loader with no length does not tell which of its batches is the last.
        """
        loop = trainer._evaluation_loop
        loop._store_dataloader_outputs = partial(_join_before, type(loop)._store_dataloader_outputs, loop)

    def on_validation_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._log_average(trainer, "test_loss" if trainer.testing else "val_loss", batch_size=_size_of(batch))

    on_test_start, on_test_batch_end = on_validation_start, on_validation_batch_end

    def on_predict_epoch_end(self, trainer: Any, module: Any) -> None:
        join(module)

    def _log_average(self, trainer: Any, name: str, **options: Any) -> None:
        average, self._average = self._average, None
        if average is not None:
            _log(trainer, name, average, sync_dist=True, **options)


def _log(trainer: Any, name: str, value: Any, **options: Any) -> None:
    """Unless the module logs that name itself. If it has yet to, its entry comes later, and Lightning takes that."""
    results = trainer._results
    if trainer.barebones or any(m.meta.name == name and not m.meta.fx.startswith(_SOURCE) for m in results.values()):
        return
    value = torch.as_tensor(value, device=trainer.strategy.root_device).detach()
    if value.numel() != 1:
        raise ShardwiseError(f"A loss reduction's 'avg' is one number, and this one has the shape {list(value.shape)}.")
    value = value.reshape(()).to(torch.promote_types(value.dtype, torch.float32), copy=True)
    when = {"on_step": trainer.training, "on_epoch": not trainer.training}
    results.log(_SOURCE, name, value, sync_dist_fn=trainer.strategy.reduce, **when, **options)


def _join_before(method: Callable[[Any], None], loop: Any) -> None:
    join(loop.trainer.lightning_module)
    method(loop)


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

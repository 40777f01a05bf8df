"""The Trainer saves and loads by its own code. These overrides add what its files lack."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partialmethod
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import is_peft_model
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from shardwise.checkpoint import load, save
from shardwise.comm import world
from shardwise.engine import (
    PackedState,
    comparing_addresses,
    is_per_tensor,
    join,
    require_host_memory,
    shard_state,
    sharded_state,
    unwrap,
    version_of,
)
from shardwise.errors import CheckpointError, ShardwiseError
from shardwise.hf import sidecar
from shardwise.hf.position import CONTEXT_RANKS, require_same_global_batch
from shardwise.optim import AdamW, Muon

LARGEST_OPTIMIZER_FILE = 128 << 30
"""No one device could train with more state than this, and all ranks would wait long for rank 0 to write it."""
NEEDS_ONE_FOLDER = (
    "Remove `save_on_each_node`, and save to a file system that all ranks share: this run's checkpoints have a sharded "
    "part, such as fp32 masters, which all ranks write to one folder."
)


class ShardedTrainer(transformers.Trainer):
    """`enable` puts this under a live trainer's class. All its methods are overrides."""

    _why_unsaveable: str | None
    """Set if the ranks' models differ, so that rank 0's files would not stand for them all."""
    _saved_version: int | None
    optimizer_cls_and_kwargs: Any

    @staticmethod
    def get_optimizer_cls_and_kwargs(args: Any, model: Any = None) -> tuple[Any, Any]:
        kind, options = transformers.Trainer.get_optimizer_cls_and_kwargs(args, model)
        return AdamW if kind is torch.optim.AdamW else kind, options

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) // getattr(self.args, CONTEXT_RANKS, 1)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        given = self.optimizer_cls_and_kwargs
        if given and isinstance(given[0], type) and issubclass(given[0], Muon):
            # The Trainer would pass a `model` from the options in place of its groups, and it takes only a class.
            options = {name: value for name, value in given[1].items() if name != "model"}
            with_model = {"__init__": partialmethod(given[0].__init__, model=unwrap(self.model))}
            self.optimizer_cls_and_kwargs = type(given[0].__name__, (given[0],), with_model), options
        try:
            with comparing_addresses():  # For 8-bit optimizers, the Trainer counts embeddings' elements by address.
                return super().create_optimizer(*args, **kwargs)
        finally:
            self.optimizer_cls_and_kwargs = given

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self._why_unsaveable:
            raise CheckpointError(self._why_unsaveable)
        with nullcontext() if _internal_call else _awaiting_rank_zero():
            super().save_model(output_dir, _internal_call)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        """Every rank calls this. Any of the methods that it calls may have been overridden to run on rank 0 alone."""
        checkpoint = Path(self._get_output_dir(trial=trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
        _save_sidecar(self, checkpoint)  # First, since the Trainer goes on to delete older checkpoints.
        self._saved_version = version = _version(self.model)
        super()._save_checkpoint(model, trial)
        with _raise_on_all_ranks(self):  # The other ranks may be about to read what rank 0 writes.
            if self.args.should_save:
                sidecar.record_weight_files(checkpoint, are_the_models=self._saved_version == version)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """An override may have swapped other weights in, such as an average."""
        self._saved_version = _version(self.model) if state_dict is None else None
        super()._save(output_dir, state_dict)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self.args.should_save or not sidecar.is_placeholder(Path(output_dir, OPTIMIZER_NAME)):
            super()._save_optimizer_and_scheduler(output_dir)
        else:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        found = _find_sidecar(self, resume_from_checkpoint)
        if _can_load_own_files(self.model, found):
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        if found:
            path = Path(resume_from_checkpoint, found.name)
            load(path, self.model, state=_reference_state(self), strict=found.is_first_release)

    def _load_best_model(self) -> None:
        best = str(self.state.best_model_checkpoint)
        found = _find_sidecar(self, best)
        if _can_load_own_files(self.model, found):
            super()._load_best_model()
        if found:
            load(Path(best, found.name), self.model, strict=found.is_first_release)
        join(self.model)  # Rank 0 may delete checkpoints next.

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        folder = Path(checkpoint)
        with _raise_on_all_ranks(self):
            require_same_global_batch(self, folder)
        self.state.train_batch_size = self._train_batch_size
        file = folder / OPTIMIZER_NAME
        found = None if file.is_file() and not sidecar.is_placeholder(file) else _find_sidecar(self, checkpoint)
        if found and found.has_optimizer:
            load(folder / found.name, self.model, _own_optimizer(self), state={"scheduler": self.lr_scheduler})
        elif file.is_file() and (folder / SCHEDULER_NAME).is_file():
            with _raise_on_all_ranks(self):
                _load_own_part(_own_optimizer(self), file)
                self.lr_scheduler.load_state_dict(torch.load(folder / SCHEDULER_NAME, weights_only=True))
        else:
            super()._load_optimizer_and_scheduler(checkpoint)


def moving_reference(trainer: Any) -> nn.Module | None:
    """TRL's reference model, if it follows the model in training."""
    reference = getattr(trainer, "ref_model", None)
    return reference if getattr(trainer.args, "sync_ref_model", False) else None


def _save_sidecar(trainer: Any, checkpoint: Path) -> None:
    args, model = trainer.args, trainer.model
    is_too_large = False
    with _raise_on_all_ranks(trainer):
        if args.should_save:
            sidecar.remove(checkpoint)
            is_too_large = not args.save_only_model and not _fits_one_file(_own_optimizer(trainer))
    is_too_large = world().any(is_too_large, "to choose how to save the optimizer")
    if not is_too_large and not needs_sidecar(trainer):
        return
    if args.save_on_each_node:
        raise CheckpointError(NEEDS_ONE_FOLDER)
    optimizer, state = None, {} if args.save_only_model else _reference_state(trainer)
    if is_too_large:
        optimizer, state = _own_optimizer(trainer), state | {"scheduler": trainer.lr_scheduler}
    save(checkpoint / sidecar.NAME, model, optimizer, state=state, trainable_only=hasattr(unwrap(model), "peft_config"))
    with _raise_on_all_ranks(trainer):
        if trainer.is_world_process_zero():
            sidecar.mark_saved(checkpoint, has_optimizer=is_too_large)


def needs_sidecar(trainer: Any) -> bool:
    """Whether the Trainer, by loading its own files, would fail to bring the weights back exactly."""
    if trainer.args.save_only_model and not trainer.args.load_best_model_at_end:
        return False
    model = unwrap(trainer.model)
    pieces = sharded_state(model).pieces
    has_masters = any(p.dtype.itemsize == 2 and (p.residual is not None or p.values.dtype != p.dtype) for p in pieces)
    if has_masters or moving_reference(trainer) is not None or _saves_only_its_adapter(model):
        return True
    if is_peft_model(model):  # For the best model, the Trainer does not look in a named adapter's subfolder.
        return trainer.args.load_best_model_at_end and model.active_adapters != ["default"]
    if not isinstance(model, transformers.PreTrainedModel):
        return False
    # `save_pretrained` undoes these, as by splitting fused experts. The Trainer loads by name, and would skip them.
    conversions = getattr(model, "_weight_conversions", None)
    return bool(get_model_conversion_mapping(model, add_legacy=False) if conversions is None else conversions)


def _saves_only_its_adapter(model: nn.Module) -> bool:
    """After transformers' own `add_adapter`. The Trainer loads an adapter's file only into a PeftModel."""
    return not is_peft_model(model) and getattr(model, "_hf_peft_config_loaded", False)


def _can_load_own_files(model: nn.Module, found: sidecar.Sidecar | None) -> bool:
    return not found or is_peft_model(model) or not (found.is_first_release or _saves_only_its_adapter(model))


def _fits_one_file(optimizer: torch.optim.Optimizer) -> bool:
    """`torch.save` holds all the tensors until it has written the last."""
    if is_per_tensor(optimizer):  # Its `state_dict` would read all the state. No rank owns much more than this one.
        nbytes = world().size * sum(PackedState.of(state).nbytes for state in optimizer.state.values())
    else:
        tensors = [leaf for leaf in tree_leaves(optimizer.state_dict()["state"]) if isinstance(leaf, Tensor)]
        nbytes = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
    try:
        require_host_memory(nbytes)
    except ShardwiseError:
        return False
    return nbytes <= LARGEST_OPTIMIZER_FILE


def _load_own_part(optimizer: torch.optim.Optimizer, file: Path) -> None:
    """The Trainer would load all the state onto each rank's device. From a mapped file, a rank reads only its part."""
    optimizer.load_state_dict(torch.load(file, map_location="cpu", mmap=True, weights_only=True))
    shard_state(optimizer)
    for state in optimizer.state.values():  # Nothing may go on using the file, which a later save can overwrite.
        state.update({name: value.clone() for name, value in state.items() if type(value) is Tensor})


def _find_sidecar(trainer: Any, checkpoint: str) -> sidecar.Sidecar | None:
    """Only rank 0 looks, since that reads the weight files."""
    found = None
    with _raise_on_all_ranks(trainer):
        if trainer.is_world_process_zero():
            found = sidecar.find(Path(checkpoint))
    fields = world().exchange(found)[0]
    return fields and sidecar.Sidecar(*fields)


@contextmanager
def _awaiting_rank_zero() -> Iterator[None]:
    """Another rank's nth block ends after rank 0's nth, and shares its failure. Rank 0 waits for none of them."""
    ranks = world()
    if ranks.store is None or ranks.size == 1:
        yield
        return
    key = f"save_model/{ranks.store.add(f'save_model calls/{ranks.rank}', 1)}"
    try:
        yield
    except Exception as error:
        if ranks.rank == 0:
            ranks.store.set(key, f"Rank 0 could not save the model: {type(error).__name__}: {error}")
        raise
    if ranks.rank == 0:
        ranks.store.set(key, "")
        return
    deadline = time.monotonic() + ranks.timeout
    while not ranks.store.check([key]):  # A blocking wait would keep the store from this rank's other threads.
        if time.monotonic() > deadline:
            raise CheckpointError(f"Rank 0 has not finished save_model after {ranks.timeout:.0f} s. Does it call that?")
        time.sleep(0.05)
    if failure := ranks.store.get(key):
        raise CheckpointError(failure.decode())


def _raise_on_all_ranks(trainer: Any) -> AbstractContextManager[None]:
    join(trainer.model)
    return world().raise_on_all_ranks(CheckpointError)


def _version(model: nn.Module) -> int:
    return sum(map(version_of, model.parameters()))


def _own_optimizer(trainer: Any) -> torch.optim.Optimizer:
    optimizer = trainer.optimizer
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def _reference_state(trainer: Any) -> dict[str, Any]:
    reference = moving_reference(trainer)
    return {} if reference is None else {"reference": reference}

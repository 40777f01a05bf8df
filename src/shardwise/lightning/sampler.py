"""Batches of a fixed global size, in an order that depends neither on the number of ranks nor on restarts."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from lightning.pytorch.overrides.distributed import _IndexBatchSamplerWrapper
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from shardwise.errors import ShardwiseError


class DataSampler(Callback):
    """A strategy's `data_sampler`. The Trainer accumulates as many micro batches as make up the global batch.

    Training reads one endless stream: each pass over the data, less the samples that do not fill a global batch.
    `consumed_samples` is the place in it, and is kept in checkpoints. Evaluation reads every sample once.

    Args:
        global_batch_size: Samples in an optimizer step, over all ranks.
        micro_batch_size: Samples in one forward of one rank.
        shuffle: Whether each pass has an order of its own. By default, whether the data loader shuffles.
        seed: Decides those orders.
        init_consumed_samples: Where a run that does not resume starts.
    """

    def __init__(
        self,
        *,
        global_batch_size: int,
        micro_batch_size: int,
        shuffle: bool | None = None,
        seed: int = 0,
        init_consumed_samples: int = 0,
    ) -> None:
        for name, value, least in (
            ("global_batch_size", global_batch_size, 1),
            ("micro_batch_size", micro_batch_size, 1),
            ("init_consumed_samples", init_consumed_samples, 0),
        ):
            if not isinstance(value, int) or value < least:
                raise ShardwiseError(f"{name} is a whole number, {least} or more, not {value!r}.")
        self.global_batch_size, self.micro_batch_size = global_batch_size, micro_batch_size
        self.shuffle, self.seed = shuffle, seed
        self.init_consumed_samples = self.consumed_samples = init_consumed_samples
        self.trainer: Any = None
        self.data_rank: tuple[int, int] | None = None
        """The strategy's, once it has started."""
        self._shift, self._shift_batch_size = 0, global_batch_size
        """The place in the stream less `consumed_samples`, and the global batch size of that stream."""

    @property
    def num_microbatches(self) -> int:
        """How many each rank runs for one optimizer step."""
        ranks = self._place()[1]
        count, left = divmod(self.global_batch_size, self.micro_batch_size * ranks)
        if left:
            raise ShardwiseError(
                f"global_batch_size={self.global_batch_size} is not a multiple of micro_batch_size="
                f"{self.micro_batch_size} times {ranks} ranks. Change one of the two sizes."
            )
        return count

    def _place(self) -> tuple[int, int]:
        return self.data_rank or ((dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1))

    def connect(self, trainer: Any) -> None:
        if trainer is not self.trainer:
            self.trainer, self.consumed_samples = trainer, self.init_consumed_samples
            self._shift, self._shift_batch_size = 0, self.global_batch_size
            trainer.callbacks.insert(0, self)
            trainer._accelerator_connector.use_distributed_sampler = False
        if trainer.training and trainer.lightning_module.automatic_optimization:
            if trainer.accumulate_grad_batches not in (1, self.num_microbatches):
                raise ShardwiseError(
                    f"The data sampler's sizes mean {self.num_microbatches} micro batches a step, and the Trainer has "
                    f"accumulate_grad_batches={trainer.accumulate_grad_batches}. Leave that out."
                )
            trainer.accumulate_grad_batches = self.num_microbatches

    def transform_dataloader(self, dataloader: Any, consumed_samples: int | None = None) -> Any:
        """A copy of `dataloader` that gives this rank's micro batches. With no Trainer, it is taken for training."""
        shuffles = _shuffles(dataloader)
        rank, ranks = self._place()
        size = len(dataloader.dataset)
        if consumed_samples is not None:
            self.consumed_samples = consumed_samples
        indices: Any
        if self.trainer is None or self.trainer.training:
            if size < self.global_batch_size:
                raise ShardwiseError(
                    f"The data set's {size} samples do not fill a global batch of {self.global_batch_size}. Lower that."
                )
            indices = _Stream(self, size, shuffles if self.shuffle is None else self.shuffle, rank, ranks)
        else:
            indices = range(rank, size, ranks)
        batches = BatchSampler(indices, self.micro_batch_size, drop_last=False)
        if self.trainer is not None and self.trainer.predicting:
            batches = _IndexBatchSamplerWrapper(batches)  # Lightning tells prediction writers the indices from it.
        changed = copy.copy(dataloader)
        # A DataLoader refuses these once it is made, and a subclass may not be made again from its attributes.
        vars(changed).update(sampler=indices, batch_sampler=batches, batch_size=self.micro_batch_size, _iterator=None)
        return changed

    def place_in(self, size: int) -> int:
        """In the stream over `size` samples. Passes have another length after a resume with another global batch."""
        old, new = (size - size % batch for batch in (self._shift_batch_size, self.global_batch_size))
        passes, offset = divmod(self.consumed_samples + self._shift, old or new)
        place = passes * new + min(offset, new)
        self._shift, self._shift_batch_size = place - self.consumed_samples, self.global_batch_size
        return place

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if (batch_idx + 1) % self.num_microbatches == 0 or trainer.is_last_batch:
            self.consumed_samples += self.global_batch_size
        if not trainer.barebones:
            count = torch.tensor(self.consumed_samples, dtype=torch.float64)
            module.log("consumed_samples", count, batch_size=1)

    def state_dict(self) -> dict[str, Any]:
        sizes = {"global_batch_size": self.global_batch_size, "num_microbatches": self._saved_microbatches()}
        return {"consumed_samples": self.consumed_samples, "shift": (self._shift, self._shift_batch_size)} | sizes

    def _saved_microbatches(self) -> int:
        """Sizes that do not divide are no fault in a run that only evaluates."""
        return max(1, self.global_batch_size // (self.micro_batch_size * self._place()[1]))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.consumed_samples = state_dict["consumed_samples"]
        self._shift, self._shift_batch_size = state_dict.get("shift", (0, state_dict["global_batch_size"]))

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        """Lightning counts an epoch's progress in micro batches, of which a step may now have another number."""
        saved = checkpoint["callbacks"].get(self.state_key)
        if not (saved and trainer.training and "loops" in checkpoint):
            return
        progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]

        def recount(batches: int) -> int:
            samples = batches // saved["num_microbatches"] * saved["global_batch_size"]
            return math.ceil(samples / self.global_batch_size) * self.num_microbatches

        for counts in (progress["total"], progress["current"]):
            _recount(counts, recount)


def _recount(counts: dict[str, int], recount: Callable[[int], int]) -> None:
    """Counts that lag behind `ready` tell Lightning in which hook the checkpoint was saved, so they keep lagging."""
    old, new = counts["ready"], recount(counts["ready"])
    counts.update({name: max(0, new - (old - count)) for name, count in counts.items()})


class _Stream:
    """This rank's indices for one epoch, from wherever its owner has got to."""

    def __init__(self, owner: DataSampler, size: int, shuffles: bool, rank: int, ranks: int) -> None:
        self._owner, self._size, self._shuffles = owner, size, shuffles
        self._rank, self._ranks = rank, ranks
        self._per_pass = size - size % owner.global_batch_size
        self._length = self._per_pass // owner.global_batch_size * owner.num_microbatches * owner.micro_batch_size
        self._epoch = 0

    def __len__(self) -> int:
        return self._length

    def set_epoch(self, epoch: int) -> None:
        """A Trainer advances `consumed_samples`. Without one, only this tells of the passes that have been made."""
        self._epoch = epoch if self._owner.trainer is None else 0

    def __iter__(self) -> Iterator[int]:
        passes, offset = divmod(self._owner.place_in(self._size) + self._epoch * self._per_pass, self._per_pass)
        order = self._order(passes)[offset:]
        if offset:
            order = torch.cat([order, self._order(passes + 1)[:offset]])
        return iter(order.view(-1, self._ranks, self._owner.micro_batch_size)[:, self._rank].flatten().tolist())

    def _order(self, number: int) -> torch.Tensor:
        if not self._shuffles:
            return torch.arange(self._per_pass, device="cpu")
        generator = torch.Generator().manual_seed(self._owner.seed + number)
        return torch.randperm(self._size, generator=generator, device="cpu")[: self._per_pass]


def _shuffles(dataloader: Any) -> bool:
    """Raises unless the loader simply reads its whole data set, since its own order is about to be dropped."""
    batches = dataloader.batch_sampler if isinstance(dataloader, DataLoader) else None
    batches = getattr(batches, "_batch_sampler", batches)
    sampler: Any = batches.sampler if type(batches) is BatchSampler else None
    if type(sampler) is DistributedSampler:
        return bool(sampler.shuffle)
    is_random = type(sampler) is RandomSampler and not sampler.replacement
    if not (is_random or type(sampler) is SequentialSampler) or len(sampler) != len(dataloader.dataset):
        raise ShardwiseError(
            "DataSampler chooses the samples itself, so it needs a DataLoader with a batch_size, a data set that has "
            "a length, and no sampler or batch_sampler of your own. Leave those out, or leave data_sampler out."
        )
    return is_random

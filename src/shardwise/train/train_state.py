"""The sharded model and its optimizer, and what is done with a batch: gradients, an update, or only the loss."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

import shardwise as sw
from shardwise import comm
from shardwise.engine import announce_backwards, quantized_parameters
from shardwise.rollout.randomness import preserving_generators
from shardwise.train.balancing import Balancing, load_figures
from shardwise.train.batches import Microbatch, Splitter
from shardwise.train.data import NO_LOSS, Sample, Samples
from shardwise.train.float8 import convert_to_float8
from shardwise.train.flops import timer_at_peak
from shardwise.train.loss import TokenLoss, Uploaded
from shardwise.train.optimizers import make_optimizer, set_rate
from shardwise.train.packing import can_pack
from shardwise.train.pretrained import Pretrained, set_stop_tokens
from shardwise.train.settings import Settings
from shardwise.train.spare_memory import SpareMemory

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# See `Splitter.pass_cost`. On a CPU a pass costs about as much as 125 tokens; the figure for GPUs is a guess.
_PASS_COST = {"cpu": 128, "cuda": 1024}
# The usual 65536 is for a mean over some 4096 tokens. Our losses are sums.
_FIRST_LOSS_SCALE = 16.0


ReadFigures = Callable[[], dict[str, Any]]
"""Collective. Waits for the device to compute a step's gradients, and gives figures that are the same on all ranks."""


class _LossScaler(torch.amp.GradScaler):
    is_optional_state = True
    """A run may change to fp16 when it resumes. Its checkpoint then has no scale, and the scaler starts afresh."""

    def divisor(self, device: torch.device) -> torch.Tensor:
        """What the losses were multiplied by. It starts the scaler, on a rank that has had no microbatch."""
        return self.scale(torch.ones((), dtype=torch.float32, device=device))

    def adapt(self, overflowed: torch.Tensor) -> None:
        """As `update`, but given the verdict, which `unscale_` would rewrite all gradients to find."""
        assert self._scale is not None and self._growth_tracker is not None
        rule = self.get_growth_factor(), self.get_backoff_factor(), self.get_growth_interval()
        torch._amp_update_scale_(self._scale, self._growth_tracker, overflowed, *rule)


class TrainState:
    """Keeps nothing that depends on the number of ranks, which may change between steps."""

    def __init__(
        self,
        settings: Settings,
        pretrained: Pretrained,
        device: torch.device,
        *,
        longest: int,
        stop_tokens: list[int],
        temperature: float = 1,
    ) -> None:
        """`longest` bounds the tokens in a sample. The loss is that of the logits divided by `temperature`."""
        self.settings = settings
        self.device = device
        self._temperature = temperature
        host_group = comm.world()
        self.precision = _best_precision(settings, device) if settings.precision == "auto" else settings.precision
        model, weights, self.float8_layers = self._open(pretrained)
        set_stop_tokens(model, stop_tokens)
        self._balancing = pretrained.balancing
        self.packs = settings.packing and can_pack(model.config, longest)
        self._loss = TokenLoss(model, device, packs=self.packs, temperature=temperature, balancing=self._balancing)
        self.parameters = cast(Any, model).num_parameters()  # It knows how many a packed weight stands for.
        self.quantized = sum(weight.numel() for weight in quantized_parameters(model)) if settings.quantize else 0
        self.vocabulary = getattr(pretrained.config.get_text_config(), "vocab_size", len(pretrained.tokenizer))
        self.trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        if not self.trainable:  # transformers freezes a model when it loads an adapter into it.
            raise sw.ShardwiseError(
                f"{pretrained.name} has an adapter beside its weights, so it opens with nothing to train. Merge the "
                "adapter with PEFT's merge_and_unload, and start from that model."
            )
        self._time_at_peak = None if pretrained.is_packed else timer_at_peak(model, device, self.precision)
        if settings.compile:
            _compile_blocks(model)
        options = _shard_options(settings, self.precision)
        self.model = sw.shard(model, weights=weights, **options).train()

        self.optimizer = make_optimizer(model, settings)
        self.scaler = _LossScaler(device.type, _FIRST_LOSS_SCALE, enabled=self.precision == "fp16")
        # A recovery needs memory at a moment that nobody can foresee, and other strategies keep their weights anyway.
        may_keep = settings.copies == 1 and settings.strategy == "full" and host_group.size > settings.replicas
        self._spare = SpareMemory(self.model, device) if may_keep and settings.keep_bytes is None else None

    def _open(self, pretrained: Pretrained) -> tuple[torch.nn.Module, Path | str | None, int]:
        """Collective. The model that the run starts from, its `weights=`, and how many layers compute in float8."""
        with comm.world().raise_on_all_ranks():
            # The frozen weights of a 16-bit file stay 16-bit.
            dtype: torch.dtype | str = torch.float32 if self.precision == "fp32" else "auto"
            model, weights = pretrained.for_sharding(self.settings, dtype)
            return model, weights, convert_to_float8(model, self.device) if self.settings.float8 else 0

    def frozen_start(self, pretrained: Pretrained) -> TokenLoss:
        """Collective. A second model, as the run's was before its first step. It computes alike, and is only run."""
        settings, device = self.settings, self.device
        with preserving_generators(device):
            model, weights, _ = self._open(pretrained)
            model.requires_grad_(False).eval()
            loss = TokenLoss(model, device, packs=self.packs, temperature=self._temperature)
            if settings.compile:
                _compile_blocks(model)
            # The other strategies, and kept weights, save gathers in backward, and this model has no backward.
            only_forward = replace(
                settings,
                strategy="full",
                keep_bytes=0,
                recompute=False,
                recompute_units=0,
                offload_inputs=False,
            )
            sw.shard(model, weights=weights, **_shard_options(only_forward, self.precision))
        return loss

    def share(
        self, samples: Samples | Sequence[Sample], lengths: np.ndarray, batch: np.ndarray, rank: int, world_size: int
    ) -> Iterator[list[Sample]]:
        """One rank's microbatches of `batch`, which holds indices into `samples` and `lengths`."""
        for indices in self.split(lengths, batch, rank, world_size):
            yield [samples[index] for index in indices]

    def split(
        self, lengths: np.ndarray, batch: np.ndarray, rank: int, world_size: int, of: TokenLoss | None = None
    ) -> list[Microbatch]:
        """As `share`, but gives the indices. The ranks of a context or tensor group get the same."""
        sharers = _sharers((of or self._loss).model, world_size)
        splitter = Splitter(
            ranks=world_size // sharers,
            max_tokens=self.settings.micro_batch_tokens * sharers,
            max_rows=self.settings.micro_batch_size,
            pass_cost=_PASS_COST[self.device.type] * sharers,
            packed=self.packs,
        )
        own = [by_group[rank // sharers] for by_group in splitter.split(batch, lengths)]
        # Lockstep is a promise to run every pass, even on nothing. And other ranks need this one's experts.
        return [microbatch for microbatch in own if microbatch or self.settings.lockstep or self.settings.expert > 1]

    def sum_over_batches(self, values: Sequence[float]) -> list[float]:
        """Collective. As a sum over the ranks, but the ranks of a context or tensor group count as one."""
        host_group = comm.world()
        sharers = _sharers(self.model, host_group.size)
        return [total / sharers for total in host_group.sum(values)]

    def upload(self, microbatches: Iterable[list[Sample]]) -> list[Uploaded]:
        return list(map(self._loss.upload, microbatches))

    def gradients(self, microbatches: list[Uploaded]) -> ReadFigures:
        """Have the optimizer's next step use the clipped gradients of the mean token loss over all ranks.

        The figures are that `loss`, the `grad_norm`, and if it is known, the `seconds_at_peak` that the devices need
        for the model's arithmetic. Nothing here waits for the device, except to count how often experts are chosen.
        """
        self.zero_grad()  # An attempt that failed may have left some.
        if self._spare is not None:
            self._spare.before_step(microbatches)
        factors = None if self._balancing is None else self._balancing_factors(self._balancing, microbatches)
        announce_backwards(self.model, len(microbatches))
        total, count = self._sum_losses(microbatches, factors)
        # The gradients are the mean over ranks of summed, scaled losses. With no limit, this call only reads them.
        raw_norm = sw.clip_grad_norm_(self.model, math.inf).to(self.device)
        host_group = comm.world()
        timer = self._time_at_peak
        own_seconds = sum(timer(each.lengths, each.labels) for each in microbatches) if timer else math.nan
        tokens, seconds = host_group.sum([count, own_seconds])
        seconds /= _sharers(self.model, host_group.size)
        at_peak = {} if math.isnan(seconds) else {"seconds_at_peak": seconds / host_group.size}
        norm = self._fold_into_update(raw_norm, tokens / host_group.size or 1.0)
        downloaded = self.download(torch.stack([total, norm.double()]))
        loads = sw.expert_load(self.model) if self.settings.expert > 1 else {}

        def read() -> dict[str, Any]:
            own_loss, grad_norm = downloaded()
            (loss,) = host_group.sum([own_loss])
            return {"loss": loss / max(tokens, 1), "grad_norm": grad_norm, **at_peak, **load_figures(loads)}

        return read

    def _fold_into_update(self, raw_norm: torch.Tensor, tokens_per_rank: float) -> torch.Tensor:
        """Tell the optimizer one divisor that unscales, normalises and clips. Return the norm before clipping.

        All ranks get the same divisor, so it also holds for the shard replicas that a rank updates for others.
        """
        divisor = self.scaler.divisor(self.device) * tokens_per_rank
        norm = raw_norm / divisor
        if limit := self.settings.max_grad_norm:
            divisor = divisor * ((norm + 1e-6) / limit).clamp(min=1.0)
        self.optimizer.grad_scale = divisor.float()
        if self.scaler.is_enabled():
            self.optimizer.found_inf = (~norm.isfinite()).float()
        return norm

    def download(self, values: torch.Tensor) -> Callable[[], list[float]]:
        """Start a copy. The function waits for that, and not for the work that the device has been given since."""
        on_host = comm.host_scratch(len(values), values.dtype, self.device)
        pending = comm.download([(on_host, values)])

        def finish() -> list[float]:
            pending.synchronize()
            return on_host.tolist()

        return finish

    def symptom(self, samples: Sequence[Sample], limit: float) -> str | None:
        """Collective. Take a step on `samples` but for its update. Say so if it fails, or its loss is over `limit`."""
        host_group, lengths = comm.world(), _lengths(samples)
        microbatches = self.share(samples, lengths, np.arange(len(samples)), host_group.rank, host_group.size)
        figures = self.gradients(self.upload(microbatches))()
        self.zero_grad()
        self._give_back_memory()
        loss, norm = figures["loss"], figures["grad_norm"]
        if math.isfinite(loss) and loss <= limit and (math.isfinite(norm) or self.has_overflowed(norm)):
            return None
        return f"on the first batch the loss is now {loss:.4g} and the gradient norm {norm:.4g}"

    def set_rate(self, lr: float) -> None:
        """Call at every step, so that this command's options win over those that a checkpoint restored."""
        set_rate(self.optimizer, lr, self.settings.weight_decay)

    def has_overflowed(self, grad_norm: float) -> bool:
        return self.scaler.is_enabled() and not math.isfinite(grad_norm)

    def update(self) -> None:
        """After an overflow in fp16, the kernel changes nothing."""
        self.optimizer.step()
        self.adapt_loss_scale()
        self.zero_grad()

    def adapt_loss_scale(self) -> None:
        """Call once after a step's `gradients`."""
        if self.optimizer.found_inf is not None:
            self.scaler.adapt(self.optimizer.found_inf)

    def zero_grad(self, *, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)
        self.optimizer.grad_scale = self.optimizer.found_inf = None

    @torch.no_grad()
    def summed_loss(self, samples: Samples | Sequence[Sample]) -> tuple[float, float]:
        """The loss of all their tokens, without any balancing loss, and the number of those."""
        self._give_back_memory()
        was_training, lengths = self.model.training, _lengths(samples)
        self.model.eval()
        host_group, by_length = comm.world(), np.argsort(lengths, kind="stable")
        chunk = max(self.settings.batch_size, 16 * host_group.size)
        batches = (by_length[start : start + chunk] for start in range(0, len(samples), chunk))
        shares = (self.share(samples, lengths, batch, host_group.rank, host_group.size) for batch in batches)
        total, count = self._sum_losses(self._loss.upload(microbatch) for share in shares for microbatch in share)
        sw.join(self.model)
        self.model.train(was_training)
        loss_sum, token_count = self.sum_over_batches([total.item(), count])
        return loss_sum, token_count

    def logprobs(
        self, samples: Sequence[Sample], rank: int, world_size: int, of: TokenLoss | None = None
    ) -> list[np.ndarray]:
        """Collective. All ranks pass all samples, and get the log-probabilities of each one's labelled tokens.

        They are the trained model's, unless `of` is from `frozen_start`.
        """
        self._give_back_memory()
        loss = of or self._loss
        own = self.split(_lengths(samples), np.arange(len(samples)), rank, world_size, of)
        with loss.running():
            computed = [loss.logprobs(loss.upload([samples[index] for index in indices])) for indices in own]
        sw.join(loss.model)
        ends = np.cumsum([np.count_nonzero(sample.labels[1:] != NO_LOSS) for sample in samples])
        places = np.split(np.arange(ends[-1]), ends[:-1])
        found = np.full(ends[-1], np.inf, np.float32)
        if any(own):
            found[np.concatenate([places[index] for index in chain(*own)])] = torch.cat(computed).cpu().numpy()
        return np.split(comm.world().combine(found, np.minimum, "to share log-probabilities"), ends[:-1])

    def _give_back_memory(self) -> None:
        if self._spare is not None:
            self._spare.give_back()

    @torch.no_grad()
    def _balancing_factors(self, balancing: Balancing, microbatches: list[Uploaded]) -> torch.Tensor:
        """From one more forward pass, which draws the same dropout and jitter as the pass that follows."""
        counts, tokens = np.zeros(0), 0
        with self._loss.running(), preserving_generators(self.device):
            for microbatch in microbatches:
                counts = self._loss.expert_counts(microbatch) + (counts if counts.size else 0)
                tokens += microbatch.labels
        sw.join(self.model)
        by_rank = [each for each in comm.world().exchange([*counts.tolist(), tokens]) if len(each) > 1]
        *totals, tokens = np.sum(by_rank, axis=0).tolist()
        # The gradients are later divided by the number of tokens, and this loss is already a mean.
        return (balancing.factors(torch.tensor(totals, dtype=torch.float64)) * tokens).float().to(self.device)

    def _sum_losses(
        self, microbatches: Iterable[Uploaded], factors: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, int]:
        """With gradients on, each microbatch has its backward too."""
        total, count = torch.zeros((), dtype=torch.float64, device=self.device), 0
        with self._loss.running():
            for microbatch in microbatches:
                loss, tokens = self._loss(microbatch, factors)
                if torch.is_grad_enabled():
                    self.scaler.scale(loss).backward()
                total += loss.detach()
                count += tokens
        return total, count


def _sharers(model: torch.nn.Module, world_size: int) -> int:
    """How many ranks have each sample. A sum over all ranks counts it that often, which cancels in a mean."""
    return world_size // sw.data_rank(model)[1]


def _lengths(samples: Samples | Sequence[Sample]) -> np.ndarray:
    return samples.lengths if isinstance(samples, Samples) else np.array([len(each.input_ids) for each in samples])


def _best_precision(settings: Settings, device: torch.device) -> str:
    if settings.residual:
        return "bf16"
    if device.type != "cuda":
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def _shard_options(settings: Settings, precision: str) -> dict[str, Any]:
    options = {
        "strategy": settings.strategy,
        "precision": sw.Precision(
            compute=DTYPES[precision],
            reduce=DTYPES[settings.reduce_dtype],
            grad=DTYPES[settings.grad_dtype],
            residual=settings.residual,
        ),
        "parallel": sw.Parallel(replicate=settings.replicas, **settings.sizes._asdict()),
        "quantize": settings.quantize,
        "offload": settings.offload,
        "recompute": settings.recompute or settings.recompute_units,
        "offload_inputs": settings.offload_inputs,
        "tile_tokens": settings.tile_tokens,
        "lockstep": settings.lockstep,
        "checksums": settings.checksums,
        "prefetch": settings.prefetch,
        "overlap": settings.overlap,
        "keep_bytes": settings.keep_bytes or 0,
        "timeout": settings.timeout,
    }
    if settings.bucket_mib is not None:
        options["bucket_bytes"] = int(settings.bucket_mib * 2**20)
    return options


def _compile_blocks(model: torch.nn.Module) -> None:
    block_names = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    blocks = [module for module in model.modules() if type(module).__name__ in block_names]
    if not blocks:
        raise sw.ShardwiseError("This model does not name its blocks, so they cannot be compiled. Leave out --compile.")
    for block in blocks:
        block.compile(dynamic=True)  # Hardly two microbatches have the same shape.

"""The summed next-token loss of a microbatch. Sums, unlike means, add up to the same however a batch is cut."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from shardwise.attention import without_cudnn_attention
from shardwise.errors import ShardwiseError
from shardwise.train.balancing import Balancing
from shardwise.train.data import NO_LOSS, Sample
from shardwise.train.head import ChunkedHead, Targets, Weighting
from shardwise.train.packing import one_sample_per_row, packed_attention, packed_inputs

_NOTHING = Sample(np.zeros(2, np.int64), np.full(2, NO_LOSS))


@dataclass(frozen=True)
class Uploaded:
    """A microbatch, as the model and the loss take it. Its tensors are on the device, or on their way there."""

    inputs: dict[str, Any]
    targets: Targets
    scored: np.ndarray
    """For each place in `input_ids`, whether it has a loss."""
    lengths: list[int]
    """How many tokens of each sample the model runs on."""
    real_places: torch.Tensor | None
    """Those that are no padding, if the balance of experts needs them."""

    @property
    def labels(self) -> int:
        return len(self.targets.tokens)

    def weighted_by(self, weighting: Weighting) -> "Uploaded":
        """The targets are in the order of the samples, and of the tokens in each."""
        return replace(self, targets=replace(self.targets, weighting=weighting))


class TokenLoss:
    """Make this before the model is sharded."""

    def __init__(
        self,
        model: Any,
        device: torch.device,
        *,
        packs: bool,
        temperature: float = 1.0,
        balancing: Balancing | None = None,
    ) -> None:
        self._balancing = balancing
        self.packs = packs
        self.model = model
        self._device = device
        self._temperature = temperature
        self._vocabulary = model.get_input_embeddings().weight.shape[0]
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._can_skip_logits = "logits_to_keep" in inspect.signature(base.forward).parameters
        self.head = ChunkedHead.of(base, temperature)
        """None where the model has to make its own logits."""

    @contextmanager
    def running(self) -> Iterator[None]:
        """The context for calls and for their backward. Outside it the model is an ordinary one."""
        with without_cudnn_attention(), packed_attention(self.model.config) if self.packs else one_sample_per_row():
            yield

    def __call__(self, microbatch: Uploaded, factors: torch.Tensor | None = None) -> tuple[torch.Tensor, int]:
        """The loss, and the number of tokens it sums over. With no samples the model still runs, and both are 0.

        With `factors` from `Balancing`, the loss includes these samples' part of the balancing loss.
        """
        loss, router_logits = self._run(microbatch)
        if self._balancing is not None and factors is not None:
            assert microbatch.real_places is not None
            loss = loss + self._balancing.loss(router_logits, microbatch.real_places, factors)
        return loss, microbatch.labels

    @torch.no_grad()
    def logprobs(self, microbatch: Uploaded) -> torch.Tensor:
        """Of each target, at the temperature."""
        logprobs = torch.empty_like(microbatch.targets.weights)

        def record(rows: slice | torch.Tensor, values: torch.Tensor) -> torch.Tensor:
            logprobs[rows] = values
            return microbatch.targets.weights[rows]

        self._run(microbatch.weighted_by(record))
        return logprobs

    def expert_counts(self, microbatch: Uploaded) -> np.ndarray:
        """How often each expert is chosen."""
        assert self._balancing is not None and microbatch.real_places is not None
        return self._balancing.counts(self._run(microbatch)[1], microbatch.real_places).cpu().numpy()

    def _real_places(self, samples: Sequence[Sample]) -> torch.Tensor:
        is_real = [np.ones(len(sample.input_ids), bool) for sample in samples] or [np.zeros(1, bool)]
        return self._upload(np.flatnonzero(self._arrange(is_real, False)))

    def upload(self, samples: Sequence[Sample]) -> Uploaded:
        """The host does not wait for the copies."""
        real_places = None if self._balancing is None else self._real_places(samples)
        samples = samples or [_NOTHING]
        # A sample's last token is only ever a target, but it does count in the balance of experts.
        lengths = [len(sample.input_ids) - (self._balancing is None) for sample in samples]
        sized = list(zip(samples, lengths, strict=True))
        ids = self._arrange([sample.input_ids[:length] for sample, length in sized], 0)
        labels = self._arrange([np.append(sample.labels[1:], NO_LOSS)[:length] for sample, length in sized], NO_LOSS)
        weights = self._arrange([np.full(length, sample.weight, np.float32) for sample, length in sized], 0)
        if (highest := max(ids.max(), labels.max())) >= self._vocabulary:  # A GPU would give a bare device-side assert.
            raise ShardwiseError(
                f"The tokenizer gave token {highest}, but the model has only {self._vocabulary} embeddings."
            )
        # Padding is on the right, where causal attention cannot see it. With no mask the fastest kernels apply.
        inputs: dict[str, Any] = {"input_ids": self._upload(ids), "use_cache": False}
        if self.packs:
            inputs |= packed_inputs(lengths, self._upload)
        scored = labels != NO_LOSS
        targets = Targets(
            self._upload(np.flatnonzero(scored)), self._upload(labels[scored]), self._upload(weights[scored])
        )
        return Uploaded(inputs, targets, scored, lengths, real_places)

    def _run(self, microbatch: Uploaded) -> tuple[torch.Tensor, Any]:
        inputs, targets, router_logits = microbatch.inputs, microbatch.targets, None

        def model(**arguments: Any) -> Any:
            nonlocal router_logits
            output = self.model(**arguments)
            router_logits = getattr(output, "router_logits", None)
            return output

        loss = self.head.loss(model, inputs, targets) if self.head else None
        if loss is None:
            self.head = None
            loss = self._from_logits(model, inputs, microbatch.scored, targets)
        return loss, router_logits

    def _from_logits(self, model: Any, inputs: dict[str, Any], scored: np.ndarray, targets: Targets) -> torch.Tensor:
        options = {}
        if self._can_skip_logits:  # Those of the prompts, up to the first answer in any row.
            scored = scored[:, scored.any(axis=0).argmax() :]
            options["logits_to_keep"] = scored.shape[1]
        targets = replace(targets, places=self._upload(np.flatnonzero(scored)))
        return targets.summed(self._cross_entropy, model(**inputs, **options).logits)

    def _cross_entropy(self, logits: torch.Tensor, targets: Targets) -> torch.Tensor:
        logits = logits.index_select(0, targets.places).float()
        if self._temperature != 1:
            logits = logits / self._temperature
        losses = F.cross_entropy(logits, targets.tokens, reduction="none")
        return losses @ targets.weights_of(slice(None), losses)

    def _arrange(self, rows: list[np.ndarray], filler: int) -> np.ndarray:
        if self.packs:
            return np.concatenate(rows)[None]
        table = np.full((len(rows), max(map(len, rows))), filler, rows[0].dtype)
        for place, row in zip(table, rows, strict=True):
            place[: len(row)] = row
        return table

    def _upload(self, array: np.ndarray) -> torch.Tensor:
        return to_device(array, self._device)


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """The host does not wait for the copy."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor

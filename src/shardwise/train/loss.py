"""The summed next-token loss of a microbatch. Sums, unlike means, add up to the same however a batch is cut."""

import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F

from shardwise.errors import ShardwiseError

if TYPE_CHECKING:
    from shardwise.train.data import Sample

NO_LOSS = -100


class TokenLoss:
    """Make this before the model is sharded. A model's auxiliary losses are left out: they depend on the microbatch."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self._model = model
        self._device = device
        self._vocabulary = model.get_input_embeddings().weight.shape[0]
        base = model.get_base_model() if hasattr(model, "peft_config") else model
        self._can_skip_logits = "logits_to_keep" in inspect.signature(base.forward).parameters

    def __call__(self, samples: Sequence["Sample"]) -> tuple[torch.Tensor, int]:
        """The loss, and the number of tokens it sums over. With no samples the model still runs, and both are 0."""
        inputs, targets = _pad(samples)
        if inputs.max() >= self._vocabulary:  # A GPU would report this as a bare device-side assert.
            raise ShardwiseError(
                f"The tokenizer gave token {inputs.max()}, but the model has only {self._vocabulary} embeddings."
            )
        scored = targets != NO_LOSS
        options = {}
        if self._can_skip_logits:  # Those of the prompts, up to the first answer in any row.
            targets = targets[:, scored.any(axis=0).argmax() :]
            options["logits_to_keep"] = targets.shape[1]
        # Padding is on the right, where causal attention cannot see it. With no mask the fastest kernels apply.
        logits = self._model(input_ids=self._upload(inputs), use_cache=False, **options).logits
        loss = F.cross_entropy(
            logits.flatten(0, 1).float(), self._upload(targets).flatten(), ignore_index=NO_LOSS, reduction="sum"
        )
        return loss, int(scored.sum())

    def _upload(self, array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        return tensor.pin_memory().to(self._device, non_blocking=True) if self._device.type == "cuda" else tensor


def _pad(samples: Sequence["Sample"]) -> tuple[np.ndarray, np.ndarray]:
    """Inputs, and the token that each position should predict. A sample's last token is only ever a target."""
    shape = max(1, len(samples)), max((len(sample.input_ids) - 1 for sample in samples), default=1)
    inputs, targets = np.zeros(shape, np.int64), np.full(shape, NO_LOSS, np.int64)
    for row, sample in enumerate(samples):
        length = len(sample.input_ids) - 1
        inputs[row, :length] = sample.input_ids[:-1]
        targets[row, :length] = sample.labels[1:]
    return inputs, targets

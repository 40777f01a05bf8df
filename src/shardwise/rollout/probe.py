"""A short comparison of the engine's log-probabilities with the trainer's.

The trainer goes first, while the engine sleeps, and keeps all of its log-probabilities after two prompts. The engine
then samples some tokens there. So an engine needs no way to score a text, and is tested on the path that generates.
"""

from collections.abc import Sequence

import torch

from shardwise.attention import without_cudnn_attention
from shardwise.errors import ShardwiseError
from shardwise.rollout.protocol import Completion, Sampling
from shardwise.rollout.trainer import Trainer
from shardwise.weights.wrappers import is_transformers_model

# The prompts never change, and one is longer than a block of vLLM's on a GPU, so a stale prefix cache shows too.
_LENGTH = 18
SAMPLING = Sampling(max_new_tokens=1, n=4)

# For the mean difference. Two right implementations round differently, and a deep model multiplies that.
_TOLERANCES = {torch.bfloat16: 0.5, torch.float16: 0.1}
_FP32, _TF32 = 1e-3, 0.05

PERIOD = 50


class Schedule:
    """When to probe, where checksums check every sync. What they cannot see, such as another configuration, lasts."""

    def __init__(self) -> None:
        self._unprobed = PERIOD

    @property
    def is_due(self) -> bool:
        return self._unprobed >= PERIOD - 1

    def note(self, *, probed: bool) -> None:
        """After a sync that went well."""
        self._unprobed = 0 if probed else self._unprobed + 1


class Probe:
    def __init__(self, trainer: Trainer) -> None:
        """Collective: it runs the trainer."""
        positions = getattr(getattr(trainer.base, "config", None), "max_position_embeddings", None) or _LENGTH + 1
        # Low ids, as the high ones may stand for images.
        text = [(11 + 37 * index) % min(trainer.vocabulary, 997) for index in range(min(_LENGTH, positions - 1))]
        self.prompts = [text[: 1 + len(text) // 4], text]
        device = trainer.device
        options = {"use_cache": False} if is_transformers_model(trainer.base) else {}
        # This has one shape, but a compiled model would keep the kernel for the other shapes that it evaluates.
        with torch.no_grad(), torch.autocast(device.type, enabled=False), without_cudnn_attention():
            output = trainer.module(torch.tensor([text], device=device), **options)
            logits = getattr(output, "logits", output)[0, [len(prompt) - 1 for prompt in self.prompts]]
            self._expected = logits.float().log_softmax(-1).cpu()
        self._dtype, self._device = trainer.dtype, device

    def check(self, completions: Sequence[Completion], dtype: torch.dtype, tolerance: float | None) -> None:
        if tolerance is None:
            fp32 = _TF32 if self._device.type == "cuda" else _FP32  # A GPU's kernels may multiply in TF32.
            tolerance = max(_TOLERANCES.get(each, fp32) for each in (dtype, self._dtype))
        gaps = [
            abs(each.logprobs[0] - self._expected[each.prompt_index, each.tokens[0]].item()) for each in completions
        ]
        gap = sum(gaps) / len(gaps)
        if not gap <= tolerance:
            raise ShardwiseError(
                f"The engine does not compute what the trainer does: their log-probabilities differ by {gap:.3g}, and "
                f"{tolerance:g} is allowed. It has stale weights or caches, or another configuration. If it is meant "
                "to differ, as when it is quantized, pass Rollout(tolerance=...)."
            )

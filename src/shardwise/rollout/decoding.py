"""Batched decoding with a transformers model.

A prompt is read once however many completions it has, only the last position gets logits, and finished rows leave
the batch. Each completion has its own random numbers, so it does not depend on what else is in the batch.
"""

import inspect
import sys
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from shardwise.errors import ShardwiseError
from shardwise.rollout.group import EngineGroup
from shardwise.rollout.protocol import Completion, Sampling

_SPARE_POSITIONS = 32


class Decoder:
    def __init__(self, model: Any, group: EngineGroup, sampling: Sampling) -> None:
        self._model, self._group, self._sampling = model, group, sampling
        self._takes = inspect.signature(model.forward).parameters
        self._pads = "position_ids" in self._takes and "attention_mask" in self._takes
        self._cache_name = next((name for name in ("cache", "past_key_values") if name in self._takes), None)
        config = model.config.get_text_config()
        learned = not getattr(config, "rope_parameters", None) and getattr(config, "max_position_embeddings", None)
        self._longest = learned if learned and learned > 0 else sys.maxsize
        # A mixture of experts would compute its balancing loss, which fails once the mask is longer than the input.
        self._always = {"output_router_logits": False} if getattr(config, "output_router_logits", False) else {}

    def complete(self, prompts: Sequence[list[int]], batch_size: int) -> list[Completion]:
        if (longest := max(map(len, prompts))) >= self._longest:
            raise ShardwiseError(f"A prompt has {longest} tokens, and the model has {self._longest} positions. Cut it.")
        done: dict[int, Completion] = {}
        for rows in self._batches(prompts, batch_size):
            done |= self._decode(prompts, rows)
        return [done[row] for row in sorted(done)]

    def _batches(self, prompts: Sequence[list[int]], size: int) -> Iterator[list[int]]:
        """Indices of completions, by their prompts' lengths. A model that cannot be padded gets equal ones."""
        n = self._sampling.n
        rows = sorted(range(len(prompts) * n), key=lambda row: len(prompts[row // n]))

        def kind(row: int) -> int:
            length = len(prompts[row // n])
            # Padding counts towards the end of learned positions, so a prompt that may reach it gets none.
            return 0 if self._pads and length + self._sampling.max_new_tokens <= self._longest else length

        for _, alike in groupby(rows, kind):
            members = list(alike)
            yield from (members[start : start + size] for start in range(0, len(members), size))

    def _decode(self, prompts: Sequence[list[int]], rows: list[int]) -> dict[int, Completion]:
        sampling, device = self._sampling, self._group.device
        distinct = {index: place for place, index in enumerate(dict.fromkeys(row // sampling.n for row in rows))}
        width = max(len(prompts[index]) for index in distinct)
        padding = [width - len(prompts[index]) for index in distinct]
        padded = [prompts[index][:1] * count + prompts[index] for index, count in zip(distinct, padding, strict=True)]
        text = torch.tensor(padded, device=device)
        mask = (torch.arange(width, device=device) >= torch.tensor(padding, device=device)[:, None]).long()
        logits, cache = self._forward(text, mask, None)

        results: dict[int, tuple[list[int], list[float]]] = {row: ([], []) for row in rows}
        generators = {row: np.random.default_rng(sampling.seed_of(row)) for row in rows}
        running, batch = set(rows), rows
        chosen: list[int] | None = [distinct[row // sampling.n] for row in rows]
        logits = logits[chosen]
        for remaining in reversed(range(min(sampling.max_new_tokens, self._longest - width))):
            draws = torch.tensor([generators[row].random() for row in batch], dtype=torch.float64, device=device)
            tokens = choose(logits, draws, sampling)
            self._group.broadcast(tokens)  # A GPU's running sums are not the same to the bit each time.
            logprobs = logits.gather(1, tokens)[:, 0] - logits.logsumexp(1)
            for row, token, logprob in zip(batch, tokens[:, 0].tolist(), logprobs.tolist(), strict=True):
                if row in running:
                    results[row][0].append(token)
                    results[row][1].append(logprob)
                    if token in sampling.stop_token_ids:
                        running.remove(row)
            if not running or not remaining:
                break
            if len(running) <= len(batch) * 7 / 8:  # Dropping rows copies the cache, so they wait for a few more.
                places = [place for place, row in enumerate(batch) if row in running]
                chosen = places if chosen is None else [chosen[place] for place in places]
                batch, tokens = [batch[place] for place in places], tokens[places]
            if chosen is not None:
                text, mask = text[chosen], mask[chosen]
                if cache is not None:
                    cache.reorder_cache(torch.tensor(chosen, device=device))
                chosen = None
            text, mask = torch.cat([text, tokens], 1), torch.cat([mask, torch.ones_like(tokens)], 1)
            logits, cache = self._forward(text, mask, cache)
        return {
            row: Completion(*results[row], row // sampling.n, "length" if row in running else "stop") for row in rows
        }

    def _forward(self, text: Tensor, mask: Tensor, cache: Any) -> tuple[Tensor, Any]:
        """The last position's logits. A model with a cache of another kind than `Cache` reads the whole text again."""
        new = slice(None) if cache is None else slice(-1, None)
        offered = {
            "attention_mask": mask if self._pads else None,
            "position_ids": (mask.cumsum(1) - 1).clamp_(min=0)[:, new],
            "logits_to_keep": 1,
            "use_cache": self._cache_name is not None,
            self._cache_name: cache,
        }
        taken = {key: offered[key] for key in self._takes if key in offered}
        output = self._model(input_ids=text[:, new], **taken, **self._always)
        if cache is None:
            cache = (
                next((value for value in output.values() if isinstance(value, Cache)), None)
                if self._cache_name
                else None
            )
            for layer in getattr(cache, "layers", ()):
                if type(layer) is DynamicLayer:
                    layer.__class__ = _PreallocatedLayer
        return output.logits[:, -1].float(), cache


def choose(logits: Tensor, draws: Tensor, sampling: Sampling) -> Tensor:
    """A column of tokens: where each row's running sum of probabilities passes its uniform draw."""
    if sampling.temperature == 0:
        return logits.argmax(1, keepdim=True)
    order = None
    if sampling.top_k is not None or sampling.top_p < 1:
        logits, order = logits.topk(min(sampling.top_k or sys.maxsize, logits.shape[1]))
    scale = min(1 / sampling.temperature, torch.finfo(logits.dtype).max)
    weights = (logits - logits.amax(1, keepdim=True)).mul_(scale).exp_()
    sums = weights.cumsum(1, dtype=torch.float64)
    total = sums[:, -1:]
    if sampling.top_p < 1:
        total = sums.gather(1, _first_reaching(sums, total * sampling.top_p))
    tokens = _first_reaching(sums, total * (1 - draws[:, None]))
    return tokens if order is None else order.gather(1, tokens)


def _first_reaching(sums: Tensor, levels: Tensor) -> Tensor:
    return torch.searchsorted(sums, levels).clamp_(max=sums.shape[1] - 1)  # NaN reaches nothing.


class _PreallocatedLayer(DynamicLayer):
    """It appends in place. Transformers' own copies all keys and values for each token."""

    keys: Tensor
    values: Tensor
    _rooms: tuple[Tensor, ...] = ()

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start = self.keys.shape[-2]
        stop = start + keys.shape[-2]
        if not self._rooms or stop > self._rooms[0].shape[-2]:
            spare = stop - start + max(_SPARE_POSITIONS, start // 8)
            self._rooms = tuple(torch.nn.functional.pad(old, (0, 0, 0, spare)) for old in (self.keys, self.values))
        for room, new in zip(self._rooms, (keys, values), strict=True):
            room[..., start:stop, :] = new
        self.keys, self.values = (room[..., :stop, :] for room in self._rooms)
        return self.keys, self.values

    def reorder_cache(self, rows: Tensor) -> None:
        super().reorder_cache(rows)
        self._rooms = ()

"""Which features of a region each rank of a tensor group computes. Attention is divided by whole heads."""

import math
import re
from collections import Counter
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.context_parallel import even_bounds, label
from shardwise.layout.parts import Partition
from shardwise.model_parallel.plan import CannotDivideError, Planned, Region

_HEAD_WIDTH = ("v_head_dim", "head_dim", "head_size", "attention_head_size")
_HEADS = ("num_heads", "num_attention_heads", "n_heads", "n_head")
_KEY_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads")
_HEADS_PER_KEY = ("num_key_value_groups", "n_rep")
_OF_KEYS = re.compile(r"(^|\.)(w?[kv]|key|value)(_[a-z_]+)?(\.|$)")
_ALIGNMENT = 64


class Division:
    """A region's features come in *units*, which no cut divides: heads, or in a feed-forward layer any few features.

    The heads are dealt evenly, and each rank gets the key heads that its own need. So ranks may share a key head.
    """

    def __init__(self, region: Region, size: int, *, as_torch_does: bool = False) -> None:
        """`as_torch_does` cuts as DTensors do, and leaves the modules' own counts of heads alone."""
        self._region, self._as_torch_does = region, as_torch_does
        self._modules = dict(region.module.named_modules(prefix=region.name))
        self._owners = [module for name, module in self._modules.items() if self._has_layer_in(name)]
        self._per_key = 1
        heads = self._count_heads() if region.is_paired and not as_torch_does else None
        self._is_attention, self.units = heads is not None, heads or self._count_features(size)
        if self.units < size:
            what = f"{self.units} {'heads' if heads else 'features'}"
            cause = f"{label(region.name, region.module)} has {what}, which are too few for {size} ranks"
            raise CannotDivideError("tensor", cause, "Choose a smaller tensor size")
        self._spans = [range(*ends) for ends in pairwise(even_bounds(self.units, size))]
        self._key_spans = [range(own[0] // self._per_key, own[-1] // self._per_key + 1) for own in self._spans]
        self._serves_evenly = [
            self._per_key == 1 or len(set(Counter(head // self._per_key for head in own).values())) == 1
            for own in self._spans
        ]

    def partition(self, layer: Planned) -> Partition:
        shape = tuple(layer.base.weight.shape)
        return Partition(shape, layer.dim, self._scaled(layer.name, layer.width), layer.style.packs)

    def part(self, name: str, rank: int, whole: Tensor, dim: int, packs: int = 1) -> Tensor:
        """Of a tensor that has along `dim` the features of the layer or parameter `name`."""
        dim %= whole.ndim
        span = self._scaled(name, whole.shape[dim] // packs)[rank]
        if packs == 1:
            return whole.narrow(dim, span.start, len(span))
        return whole.unflatten(dim, (packs, -1)).narrow(dim + 1, span.start, len(span)).flatten(dim, dim + 1)

    def spread(self, name: str, rank: int, part: Tensor, dim: int) -> Tensor:
        """Attention wants each key head to serve equally many. Where a rank's do not, each head gets a copy."""
        if not self._is_for_keys(name) or self._serves_evenly[rank]:
            return part
        keys = self._key_spans[rank]
        by_head = part.chunk(len(keys), dim)
        return torch.cat([by_head[head // self._per_key - keys.start] for head in self._spans[rank]], dim)

    def take(self, name: str, rank: int, whole: Tensor, dim: int, packs: int = 1) -> Tensor:
        return self.spread(name, rank, self.part(name, rank, whole, dim, packs), dim)

    def parameters(self) -> list[tuple[str, nn.Module, str]]:
        """Those outside the layers that have rows for each unit: the plan's, and norms with a weight for each head."""
        found = []
        for path, module in self._modules.items():
            for key, parameter in module.named_parameters(recurse=False):
                name = f"{path}.{key}".lstrip(".")
                count = self.units // self._per_key if self._is_for_keys(name) else self.units
                is_norm = self._is_attention and "norm" in path.rpartition(".")[2] and parameter.ndim == 2
                if (module, key) in self._region.parameters or (is_norm and len(parameter) == count):
                    found.append((name, module, key))
        return found

    def attributes(self, rank: int) -> list[tuple[nn.Module, str, int]]:
        """The modules' counts of heads, as they are on this rank."""
        heads = len(self._spans[rank])
        keys = len(self._key_spans[rank]) if self._serves_evenly[rank] else heads
        counts = (
            (_HEADS, self.units, heads),
            (_KEY_HEADS, self.units // self._per_key, keys),
            (_HEADS_PER_KEY, self._per_key, heads // keys),
        )
        return [
            (module, name, own)
            for module in (self._owners if self._is_attention else ())
            for names, whole, own in counts
            for name in names
            if vars(module).get(name) == whole != own
        ]

    def _count_heads(self) -> int | None:
        inputs = next(layer.width for layer in self._region.layers if not layer.style.by_output)
        width = self._attribute(_HEAD_WIDTH)
        heads = inputs // width if width and inputs % width == 0 else self._attribute(_HEADS)
        if not heads or inputs % heads:
            return None
        keys = [layer.width for layer in self._region.layers if self._is_named_for_keys(layer.name)]
        if per_key := self._attribute(_HEADS_PER_KEY):
            self._per_key = per_key
        elif keys and min(keys) < inputs:  # The model works out the ratio, which must stay the same on every rank.
            heads = heads * min(keys) // inputs
        counts = (
            (each.width, heads // self._per_key if self._is_for_keys(each.name) else heads)
            for each in self._region.layers
        )
        if all(count and total % count == 0 for total, count in counts):
            return heads
        self._per_key = 1
        return None

    def _count_features(self, size: int) -> int:
        features = math.gcd(*(layer.width for layer in self._region.layers))
        if features % size == 0 or self._as_torch_does:
            return features
        # Matrix products are fastest on multiples of the alignment.
        return features // _ALIGNMENT if features % _ALIGNMENT == 0 and features >= 8 * _ALIGNMENT * size else features

    def _scaled(self, name: str, width: int) -> tuple[range, ...]:
        is_for_keys = self._is_for_keys(name)
        each = width // (self.units // self._per_key if is_for_keys else self.units)
        return tuple(
            range(own.start * each, own.stop * each) for own in (self._key_spans if is_for_keys else self._spans)
        )

    def _is_for_keys(self, name: str) -> bool:
        return self._per_key > 1 and self._is_named_for_keys(name)

    def _is_named_for_keys(self, name: str) -> bool:
        return bool(_OF_KEYS.search(name.removeprefix(self._region.name)))

    def _has_layer_in(self, name: str) -> bool:
        return not name or any(layer.name.startswith(f"{name}.") for layer in self._region.layers)

    def _attribute(self, names: tuple[str, ...]) -> Any:
        found = (vars(module).get(name) for name in names for module in self._owners)
        return next((each for each in found if type(each) is int and each > 0), None)

"""The default engine: a second copy of the transformers model, perhaps split over a group, with weights of its own."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.attention import without_cudnn_attention
from shardwise.checkpoint.exporting import stand_in
from shardwise.engine import set_data
from shardwise.rollout.decoding import Decoder
from shardwise.rollout.group import EngineGroup
from shardwise.rollout.protocol import Completion, Sampling
from shardwise.rollout.tensor_parallel import split_layers
from shardwise.rollout.trainer import Trainer
from shardwise.rollout.transfer import WeightConverter


class EmbeddedEngine:
    """It takes tensors under the model's own names, so experts that the model fuses are never taken apart."""

    def __init__(self, trainer: Trainer, converter: WeightConverter, tp: int) -> None:
        self.tp, self.dtype = tp, trainer.dtype
        self.batch_size = 256
        """The most completions that are decoded at once. Lower it if their cache does not fit."""
        self._trainer = trainer
        self._group: EngineGroup | None = None
        self.model: Any = stand_in(converter.outline.module, converter.outline.tensors)
        self._parts = split_layers(self.model, converter.outline, tp, trainer.host_group.rank % tp, self._awake_group)
        self._weights: dict[str, Tensor] = {}
        self._shapes: dict[Tensor, list[int]] = {}
        """Of this rank's part of each weight, when it has memory."""
        self._make_weights(converter)

        is_mixed = len({param.dtype for param in self.model.parameters()}) > 1
        for module in self.model.modules():
            vars(module)["training"] = False
            vars(module).pop("_compiled_call_impl", None)  # It would call the trainer's module.
            if is_mixed and isinstance(module, nn.Linear | nn.LayerNorm) and module.weight is not None:
                module.register_forward_pre_hook(_cast_input)

    @torch.inference_mode(False)
    def _make_weights(self, converter: WeightConverter) -> None:
        """They have no memory yet. Tied names share one."""
        made: dict[Tensor, Tensor] = {}
        for name, full in converter.outline.tensors.items():
            path, _, key = name.rpartition(".")
            module: Any = self.model.get_submodule(path)
            is_parameter = key in module._parameters
            if full not in made:
                dtype = torch.float32 if name in converter.uncast else self.dtype
                empty = _nothing(dtype if is_parameter and full.is_floating_point() else full.dtype)
                made[full] = nn.Parameter(empty, requires_grad=False) if is_parameter else empty
                self._shapes[made[full]] = list(self.own_part(name, torch.empty(full.shape, device="meta")).shape)
            table = module._parameters if is_parameter else module._buffers
            table[key] = self._weights[name] = made[full]

    def wake_weights(self) -> None:
        device = self._trainer.device
        with torch.inference_mode(False):
            for weight, shape in self._shapes.items():
                kept = list(weight.shape) == shape
                set_data(weight, weight.to(device) if kept else torch.empty(shape, dtype=weight.dtype, device=device))

    def load(self, weights: Iterator[tuple[str, Tensor]]) -> Collection[str]:
        unwritten = set(self._weights)
        written: set[Tensor] = set()
        for name, tensor in weights:
            weight = self._weights[name]
            if weight not in written:
                weight.copy_(self.own_part(name, tensor))
                written.add(weight)
            unwritten.discard(name)
        return unwritten

    def weights(self) -> Iterable[Tensor]:
        return self._shapes.keys()

    def own_part(self, name: str, tensor: Tensor) -> Tensor:
        return self._parts[name](tensor) if name in self._parts else tensor

    def wake_cache(self) -> None:
        """No cache outlives a call of `generate`."""
        self._group = EngineGroup(self._trainer, self.tp)

    def generate(self, prompts: Sequence[list[int]], sampling: Sampling) -> list[Completion]:
        group = self._awake_group()
        with torch.inference_mode(), torch.autocast(group.device.type, enabled=False), without_cudnn_attention():
            return Decoder(self.model, group, sampling).complete(prompts, self.batch_size)

    def sleep(self, *, keep_weights: bool) -> None:
        self._group = None
        with torch.inference_mode(False):
            for weight in self._shapes:
                set_data(weight, weight.cpu() if keep_weights else _nothing(weight.dtype))

    def _awake_group(self) -> EngineGroup:
        assert self._group is not None
        return self._group


def _nothing(dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device="cpu")


def _cast_input(module: Any, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return args[0].to(module.weight.dtype), *args[1:]
